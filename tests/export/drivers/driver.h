#include <stddef.h>
#include <stdint.h>

/* From the file that a test writes for its library. */
size_t memory_size(void);
int call(size_t function, void *memory, void **arguments);

/* From posix.c, windows.c or board.c. */
void *room_for(size_t bytes);
void take(void *data, size_t bytes);
void give(const void *data, size_t bytes);
