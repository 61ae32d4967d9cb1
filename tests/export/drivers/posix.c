/* Every buffer ends at a guard page. Under valgrind it is on the heap instead, where both ends are watched. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"
#include "files.h"

void *room_for(size_t bytes) {
    if (getenv("ON_HEAP")) {
        void *block;
        if (posix_memalign(&block, 64, bytes + !bytes)) abort();
        return block;
    }
    size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
    char *block = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED || (room && mprotect(block + page, room, PROT_READ | PROT_WRITE))) abort();
    memset(block + page, 0xFF, room);
    return block + page + room - bytes;
}
