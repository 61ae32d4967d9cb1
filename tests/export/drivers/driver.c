/* Plays a script of calls. Each is its function, its number of arguments, and then a kind and a number for each. */
#include "driver.h"

enum { INIT, RUN, FLUSH, PROCESS, SET, REWIND, MOST_ARGUMENTS = 256 };
enum { SIZE, INPUT, OUTPUT };

static size_t next_number(void) {
    uint64_t number = UINT64_MAX;
    take(&number, sizeof number);
    return (size_t)number;
}

int main(void) {
    void *memory = room_for(memory_size());
    for (size_t function; (function = next_number()) <= REWIND;) {
        static void *arguments[MOST_ARGUMENTS];
        static size_t kinds[MOST_ARGUMENTS], numbers[MOST_ARGUMENTS];
        size_t count = next_number();
        for (size_t i = 0; i < count; i++) {
            kinds[i] = next_number();
            numbers[i] = next_number();
            arguments[i] = kinds[i] == SIZE ? (void *)numbers[i] : room_for(numbers[i]);
            if (kinds[i] == INPUT) take(arguments[i], numbers[i]);
        }
        int32_t status = call(function, memory, arguments);
        give(&status, sizeof status);
        for (size_t i = 0; i < count; i++)
            if (kinds[i] == OUTPUT && status == 0) give(arguments[i], numbers[i]);
    }
    return 0;
}
