/* An example. Once you change it, exporting again leaves it alone (ac11981e). */
/*     cc -O2 main.c model.o -lm -o model
 *     ./model model.weights [input_x [output_y]]
 *
 * Each array is a file of raw numbers, as NumPy's tofile writes them. An input with no file is all zeros.
 */
#define _POSIX_C_SOURCE 200809L

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "model.h"

static char workspace[MODEL_WORKSPACE_BYTES];
static float input_x[MODEL_INPUT_X_COUNT];
static float output_y[MODEL_OUTPUT_Y_COUNT];

static void fail(const char *what, const char *why) {
    if (why) fprintf(stderr, "%s: %s\n", what, why);
    else perror(what);
    exit(1);
}

void load(const char *path, void *array, size_t bytes) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, NULL);
    if (fread(array, 1, bytes, file) != bytes || fgetc(file) != EOF) fail(path, "it has another size than that input");
    fclose(file);
}

void save(const char *path, const void *array, size_t bytes) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(array, 1, bytes, file) != bytes || fclose(file)) fail(path, NULL);
}

#define SHOW(array, count)                                                                  \
    do {                                                                                    \
        ptrdiff_t top = 0;                                                                  \
        printf(#array ":");                                                                 \
        for (ptrdiff_t at = 0; at < count; at++) {                                          \
            if (at < 5) printf(" %g", (double)array[at]);                                   \
            if (array[at] > array[top]) top = at;                                           \
        }                                                                                   \
        printf("%s (the largest is number %td)\n", count > 5 ? " ..." : "", top);           \
    } while (0)

#if MODEL_THREADS > 1
#include <pthread.h>

/* It keeps a core busy. A program that runs seldom would wake its helpers just before each run. */
static void *help(void *thread) {
    while (model_help(workspace, (int)(intptr_t)thread) == MODEL_OK) continue;
    return NULL;
}
#endif

int main(int count, char **arguments) {
    if (count < 2) fail("usage", "model model.weights [input_x [output_y]]");
    char *path = arguments[1], **files = arguments + 2;

    struct stat about;
    int file = open(path, O_RDONLY);
    if (file < 0 || fstat(file, &about)) fail(path, NULL);
    const void *weights = about.st_size ? mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_PRIVATE, file, 0) : "";
    if (weights == MAP_FAILED) fail(path, NULL);

    int status = model_init(workspace, sizeof workspace, weights, (size_t)about.st_size);
    if (status) fail(path, model_message(status));
#if MODEL_THREADS > 1
    pthread_t helper;
    for (intptr_t thread = 1; thread < MODEL_THREADS; thread++) pthread_create(&helper, NULL, help, (void *)thread);
#endif

    if (*files) load(*files++, input_x, MODEL_INPUT_X_COUNT * sizeof *input_x);
    status = model_run(workspace, input_x, output_y);
    if (status) fail("model", model_message(status));
    if (*files) save(*files++, output_y, MODEL_OUTPUT_Y_COUNT * sizeof *output_y);
    SHOW(output_y, MODEL_OUTPUT_Y_COUNT);
    return 0;
}
