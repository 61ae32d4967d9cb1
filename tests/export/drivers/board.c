/* Start-up for the MPS2 boards that QEMU has. Files are the host's, by semihosting. */
#include "driver.h"

enum { OPEN = 0x01, WRITE = 0x05, READ = 0x06, EXIT = 0x18 };
enum { READING = 1, WRITING = 5, FINISHED = 0x20026, FAILED = 0x20023 };

extern char stack_top[], heap_start[], heap_end[];
int main(void);

static uintptr_t ask_host(uintptr_t operation, const void *argument) {
    register uintptr_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void fail(void) { ask_host(EXIT, (void *)FAILED); }

void start(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* CPACR: turn the FPU on */
    __asm__ volatile("dsb\nisb" ::: "memory");
    ask_host(EXIT, (void *)(main() ? FAILED : FINISHED));
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, start, fail, fail};

void *room_for(size_t bytes) {
    static char *top = heap_start;
    volatile char *block = top;
    top += (bytes + 63) / 64 * 64;
    if (top > heap_end) fail();
    for (size_t i = 0; i < bytes; i++) block[i] = 0xFF;
    return (void *)block;
}

void take(void *data, size_t bytes) {
    static uintptr_t file;
    if (!file) file = ask_host(OPEN, (uintptr_t[]){(uintptr_t) "script", READING, 6});
    ask_host(READ, (uintptr_t[]){file, (uintptr_t)data, bytes});
}

void give(const void *data, size_t bytes) {
    static uintptr_t file;
    if (!file) file = ask_host(OPEN, (uintptr_t[]){(uintptr_t) "results", WRITING, 7});
    ask_host(WRITE, (uintptr_t[]){file, (uintptr_t)data, bytes});
}
