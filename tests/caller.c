/* caller WORKSPACE_BYTES THREADS ARRAY...
 *
 * Runs ./model.so on these files, in place, and exits with its status. All its memory lies against a page that
 * crashes the process when touched: first at the start, and then at the end. The workspace starts out full of NaN.
 */
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST = 32 };
#define FOUR(x) (x)[0].bytes, (x)[1].bytes, (x)[2].bytes, (x)[3].bytes
#define SIXTEEN(x) FOUR(x), FOUR(x + 4), FOUR(x + 8), FOUR(x + 12)

struct block { char *bytes; size_t size; };
struct helper { void *workspace; int number; };

static int at_end, (*help)(void *, int);
static _Atomic int is_over;

static struct block guarded(size_t size) {
    size_t page = getpagesize(), inside = (size + page - 1) / page * page;
    char *start = (char *)mmap(NULL, inside + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    assert(!inside || !mprotect(start, inside, PROT_READ | PROT_WRITE));
    memset(start, 255, inside);
    return (struct block){start + at_end * (inside - size), size};
}

static struct block content_of(const char *path) {
    FILE *file = fopen(path, "rb");
    fseek(file, 0, SEEK_END);
    struct block block = guarded(ftell(file));
    rewind(file);
    assert(fread(block.bytes, 1, block.size, file) == block.size && !fclose(file));
    return block;
}

static void *serve(void *given) {
    struct helper *helper = given;
    while (!is_over) assert(!help(helper->workspace, helper->number));
    return NULL;
}

int main(int count, char **arguments) {
    void *maths = dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL), *library = dlopen("./model.so", RTLD_NOW);
    if (!maths || !library) fprintf(stderr, "%s\n", dlerror()), abort();
    int (*init)(void *, size_t, void *, size_t) = dlsym(library, "model_init");
    int (*run)(void *, ...) = dlsym(library, "model_run"); /* on Linux, such a call is like any other */
    help = dlsym(library, "model_help");
    int threads = atoi(arguments[2]), arrays = count - 3;
    assert(arrays <= MOST && threads <= MOST);

    struct block found[2][MOST] = {0};
    for (at_end = 0; at_end < 2; at_end++) {
        struct block workspace = guarded(atol(arguments[1])), weights = content_of("model.weights"), *x = found[at_end];
        for (int at = 0; at < arrays; at++) x[at] = content_of(arguments[3 + at]);
        int status = init(workspace.bytes, workspace.size, weights.bytes, weights.size);
        if (status) return status;

        pthread_t ids[MOST];
        struct helper helpers[MOST];
        is_over = 0;
        for (int at = 1; at < threads; at++) {
            helpers[at] = (struct helper){workspace.bytes, at};
            assert(!pthread_create(&ids[at], NULL, serve, &helpers[at]));
        }
        status = run(workspace.bytes, SIXTEEN(x), SIXTEEN(x + 16));
        is_over = 1;
        for (int at = 1; at < threads; at++) pthread_join(ids[at], NULL);
        if (status) return status;
    }
    for (int at = 0; at < arrays; at++) {
        struct block first = found[0][at], second = found[1][at];
        FILE *file = fopen(arguments[3 + at], "wb");
        assert(!memcmp(first.bytes, second.bytes, first.size));
        assert(fwrite(first.bytes, 1, first.size, file) == first.size && !fclose(file));
    }
    return 0;
}
