// Usage: caller LIBRARY SYMBOL first|second SIZE...
// Reads every tensor from standard input, calls the kernel by one convention, and writes every tensor back.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int launch_first(int (*task)(int, int, void *), void *data, int ignored) {
    for (int id = 2; id >= 0; id--) task(id, 3, data);
    return 0;
}

static int launch_second(int (*task)(int, int, void *, void *), void *data, void *extra, int count) {
    for (int id = 0; id < count; id++) task(id, count, data, extra);
    return 0;
}

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW), *kernel = library ? dlsym(library, argv[2]) : NULL;
    if (!kernel) return fputs(dlerror(), stderr), 1;
    int count = argc - 4, threads = 5;
    void *first[4] = {launch_first, malloc, free}, *second[1] = {launch_second}, *arguments[count + 1];
    arguments[0] = first;
    for (int n = 1; n <= count; n++) {
        size_t size = atol(argv[3 + n]);
        arguments[n] = malloc(size + 1);
        if (fread(arguments[n], 1, size, stdin) != size) return 1;
    }
    if (!strcmp(argv[3], "first"))
        ((void (*)(void **))kernel)(arguments);
    else
        ((void (*)(void *, int *, void **))kernel)(second, &threads, arguments + 1);
    for (int n = 1; n <= count; n++) fwrite(arguments[n], 1, atol(argv[3 + n]), stdout);
    return 0;
}
