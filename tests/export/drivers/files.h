/* For the systems that have a C library. */
#include <stdio.h>
#include <stdlib.h>

void take(void *data, size_t bytes) {
    static FILE *script;
    if (!script && !(script = fopen("script", "rb"))) abort();
    if (fread(data, 1, bytes, script) != bytes && !feof(script)) abort();
}

void give(const void *data, size_t bytes) {
    static FILE *results;
    if (!results && !(results = fopen("results", "wb"))) abort();
    if (fwrite(data, 1, bytes, results) != bytes) abort();
}
