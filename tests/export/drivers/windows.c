/* Every buffer ends at a page that is only reserved. */
#include <string.h>
#include <windows.h>

#include "driver.h"
#include "files.h"

void *room_for(size_t bytes) {
    size_t page = 4096, room = (bytes + page - 1) / page * page;
    char *block = VirtualAlloc(NULL, room + 2 * page, MEM_RESERVE, PAGE_NOACCESS);
    if (!block || (room && !VirtualAlloc(block + page, room, MEM_COMMIT, PAGE_READWRITE))) abort();
    memset(block + page, 0xFF, room);
    return block + page + room - bytes;
}
