/* Exported by onnx-workbench.
 * Model:  "g"
 * Target: x86_64-unknown-linux-gnu
 */
#ifndef MODEL_EXPORTED_H
#define MODEL_EXPORTED_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MODEL_FORMAT_VERSION 1
#define MODEL_THREADS 1
#define MODEL_WORKSPACE_BYTES 576

/* The elements of each array. */
#define MODEL_INPUT_X_COUNT 5 /* "x": float32[5] */
#define MODEL_OUTPUT_Y_COUNT 5 /* "y": float32[5] */

/* What each function returns. */
enum {
    MODEL_OK = 0,
    MODEL_WRONG_PROCESSOR = 1,
    MODEL_BAD_ARGUMENT = 2,
    MODEL_SMALL_WORKSPACE = 3,
    MODEL_NOT_WEIGHTS = 4,
    MODEL_OTHER_VERSION = 5,
    MODEL_OTHER_MODEL = 6,
    MODEL_TRUNCATED = 7,
    MODEL_DAMAGED = 8,
    MODEL_NO_WEIGHTS = 9,
    MODEL_BAD_INDEX = 10,
};

/* Checks the processor and the weights, and prepares a workspace: any memory of that size, which must then stay where
 * it is. The weights are the content of a .weights file. They are not copied, and are read fastest from a multiple
 * of 64. Call it again, between runs, to swap in others. If it fails, the old ones stay in use. */
int model_init(void *workspace, size_t workspace_bytes, const void *weights, size_t weights_bytes);

/* One call at a time for each workspace. Workspaces may share weights. */
int model_run(void *workspace, const float *input_x, float *output_y);

/* Lends this thread, numbered from 1 and below MODEL_THREADS, to the runs in that workspace. It spins, and returns
 * once there has been no work for a moment. A run does by itself whatever no thread has taken. */
int model_help(void *workspace, int thread);

static inline const char *model_message(int status) {
    switch (status) {
    case MODEL_OK: return "no error";
    case MODEL_WRONG_PROCESSOR: return "this processor lacks instructions that the code was compiled for";
    case MODEL_BAD_ARGUMENT: return "a pointer is NULL, an output overlaps another array, or there is no such thread";
    case MODEL_SMALL_WORKSPACE: return "the workspace is too small";
    case MODEL_NOT_WEIGHTS: return "that is not a file of weights";
    case MODEL_OTHER_VERSION: return "the weights are in another version of the format";
    case MODEL_OTHER_MODEL: return "the weights are for another graph, or for code that was compiled otherwise";
    case MODEL_TRUNCATED: return "the weights are cut short";
    case MODEL_DAMAGED: return "the weights do not match their checksum";
    case MODEL_NO_WEIGHTS: return "this workspace has not been given weights";
    case MODEL_BAD_INDEX: return "an index is out of range";
    default: return "no such status";
    }
}

#ifdef __cplusplus
}
#endif

#endif
