// The C interface of Headwater's runtime. docs/c-api.md is its guide.
//
// A function that can fail returns NULL, or an error that the caller frees. A
// session is used by one thread at a time. A list of tensors that a session
// returns is its own, and lasts until it next returns one.

#ifndef HEADWATER_HEADWATER_H
#define HEADWATER_HEADWATER_H

// NOLINTBEGIN(modernize-*, readability-*)

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Such as "0.1.0".
const char *headwater_version(void);

//===----------------------------------------------------------------------===//
// Errors
//===----------------------------------------------------------------------===//

typedef struct headwater_error headwater_error;

typedef enum {
  /// A file, a tensor or an argument is wrong. No state has changed.
  HEADWATER_BAD_INPUT = 1,
  /// The device, or a library that it needs, cannot be used.
  HEADWATER_UNAVAILABLE = 2,
  HEADWATER_OUT_OF_MEMORY = 3,
  HEADWATER_INTERNAL = 4,
} headwater_code;

headwater_code headwater_error_code(const headwater_error *error);
/// Names the file, tensor or node at fault. It lasts as long as the error.
const char *headwater_error_message(const headwater_error *error);
void headwater_error_free(headwater_error *error);

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

/// Numbered as in ONNX.
typedef enum {
  HEADWATER_FLOAT32 = 1,
  HEADWATER_UINT8 = 2,
  HEADWATER_INT8 = 3,
  HEADWATER_UINT16 = 4,
  HEADWATER_INT16 = 5,
  HEADWATER_INT32 = 6,
  HEADWATER_INT64 = 7,
  HEADWATER_BOOL = 9,
  HEADWATER_FLOAT16 = 10,
  HEADWATER_FLOAT64 = 11,
  HEADWATER_UINT32 = 12,
  HEADWATER_UINT64 = 13,
  HEADWATER_BFLOAT16 = 16,
} headwater_dtype;

/// A view of dense, row-major elements.
typedef struct {
  const char *name;
  /// A headwater_dtype.
  int32_t dtype;
  int32_t rank;
  const int64_t *shape;
  void *data;
} headwater_tensor;

typedef struct {
  const headwater_tensor *items;
  size_t count;
} headwater_tensors;

//===----------------------------------------------------------------------===//
// Sessions
//===----------------------------------------------------------------------===//

typedef struct headwater_session headwater_session;

/// Says whether "cpu" or "cuda" can be used. The description names the device
/// and its features, and lasts until this thread's next probe.
headwater_error *headwater_probe(const char *device, const char **description);

/// Loads a program from `headwater compile`, and the weights of a .safetensors
/// or .npz file. If `weights` is NULL, each must be written or bound before the
/// first call. Neither file is read after this.
headwater_error *headwater_open(const char *program, const char *weights,
                                headwater_session **session);
void headwater_close(headwater_session *session);

/// What an entry takes, without data. An axis of any length is -1.
headwater_error *headwater_list_inputs(headwater_session *session,
                                       const char *entry,
                                       headwater_tensors *inputs);

/// Runs an entry on host tensors, and waits for its outputs. An input of
/// another type is converted if that loses nothing. "backward" belongs to the
/// last run of "forward", and takes its outputs too.
headwater_error *headwater_run(headwater_session *session, const char *entry,
                               headwater_tensors inputs,
                               headwater_tensors *outputs);

/// Random numbers are a function of the seed and of the count of earlier calls.
/// Both start at zero.
headwater_error *headwater_seed(headwater_session *session, uint64_t seed,
                                uint64_t calls);

/// The most device memory that the session has held.
int64_t headwater_peak_bytes(const headwater_session *session);

//===----------------------------------------------------------------------===//
// Training
//===----------------------------------------------------------------------===//

/// If either is not finite, the step has changed no weight. With --accumulate,
/// running statistics move with each batch whose own loss is finite, even if
/// the step later fails.
typedef struct {
  float loss;
  /// Before clipping.
  float grad_norm;
} headwater_step_result;

/// One step on the rows of all `batches`. More than one needs a program that
/// was compiled with --accumulate. `result` may be NULL.
headwater_error *headwater_step(headwater_session *session,
                                const headwater_tensors *batches, size_t count,
                                float learning_rate,
                                headwater_step_result *result);

/// The two halves of a step, for a program that was compiled with --accumulate.
/// The first replaces the gradients, and the second uses and clears them. If
/// the first fails on a batch, there are none.
headwater_error *headwater_compute_gradients(headwater_session *session,
                                             const headwater_tensors *batches,
                                             size_t count, float *loss);
headwater_error *headwater_update(headwater_session *session,
                                  float learning_rate,
                                  headwater_step_result *result);

/// The gradient of a trained weight, between those two, on the host.
headwater_error *headwater_read_gradient(headwater_session *session,
                                         const char *weight,
                                         headwater_tensor *gradient);

/// The loss on the rows of all `batches`, with dropout off. Nothing changes.
headwater_error *headwater_evaluate(headwater_session *session,
                                    const headwater_tensors *batches,
                                    size_t count, float *loss);

/// The steps so far, with those of a restored checkpoint.
uint64_t headwater_step_count(const headwater_session *session);

//===----------------------------------------------------------------------===//
// State
//===----------------------------------------------------------------------===//

/// These may be joined with `|`.
typedef enum {
  HEADWATER_FIXED_WEIGHTS = 1,
  HEADWATER_UPDATED_WEIGHTS = 2,
  HEADWATER_OPTIMIZER_STATE = 4,
} headwater_state_kind;

/// The states of these kinds, without data.
headwater_error *headwater_list_states(headwater_session *session, int kinds,
                                       headwater_tensors *states);

/// The states that an entry reads or writes, without data.
headwater_error *headwater_list_used_states(headwater_session *session,
                                            const char *entry,
                                            headwater_tensors *states);

/// These copy a state to and from the host. What is read lasts as a list does.
headwater_error *headwater_read_state(headwater_session *session,
                                      const char *name,
                                      headwater_tensor *value);
headwater_error *headwater_write_state(headwater_session *session,
                                       const headwater_tensor *value);

/// Writes all weights, for `headwater merge` or `headwater_open`.
headwater_error *headwater_save_weights(headwater_session *session,
                                        const char *path);

/// A checkpoint is a folder with the updated weights, the optimizer's state,
/// the step count and the random state. A failure keeps what was there before.
headwater_error *headwater_save(headwater_session *session, const char *folder);
headwater_error *headwater_restore(headwater_session *session,
                                   const char *folder);

//===----------------------------------------------------------------------===//
// Ranks
//===----------------------------------------------------------------------===//

/// Processes that the caller has connected, as MPI or torch.distributed does.
typedef struct {
  int32_t rank;
  int32_t size;
  /// The GPU's number among the visible ones.
  int32_t device;
  void *context;
  /// These work in place on host memory, block, and return 0 on success. On a
  /// GPU they only set up NCCL. With one rank they may be NULL.
  int (*sum)(void *context, void *data, int64_t count, int32_t dtype);
  int (*broadcast)(void *context, void *data, int64_t bytes, int32_t root);
} headwater_group;

/// As `headwater_open`. With several ranks, the program must have been compiled
/// with --zero-stage, and the weights must be the same on all. All ranks then
/// open, step, update, save and restore together; if one fails, all must stop.
headwater_error *headwater_open_in_group(const char *program,
                                         const char *weights,
                                         const headwater_group *group,
                                         headwater_session **session);

/// A sharded state is a vector, which begins at `start` among the `total`
/// elements of the whole. Any other state begins at 0.
headwater_error *headwater_get_shard(headwater_session *session,
                                     const char *name, int64_t *start,
                                     int64_t *total);

//===----------------------------------------------------------------------===//
// Sharing the device
//===----------------------------------------------------------------------===//

/// Keeps states in the caller's device memory from now on. Each starts on a
/// 64-byte boundary, and must outlive its use.
headwater_error *headwater_bind_states(headwater_session *session,
                                       headwater_tensors states);

/// Says that the caller has written bound weights.
headwater_error *headwater_weights_changed(headwater_session *session);

/// Orders the session's work with that of a CUDA stream, in both directions.
headwater_error *headwater_set_stream(headwater_session *session, void *stream);

/// Queues an entry. Its inputs have exactly its types, lie on the host or the
/// device, and stay as they are until it has run. Its outputs lie on the device
/// until the next call begins, so they must be copied to be its inputs. An
/// index that is out of range is reported by `headwater_wait`, or else by the
/// next call.
///
/// "forward" keeps what "backward" needs in the frame of the given number.
headwater_error *headwater_launch(headwater_session *session, const char *entry,
                                  headwater_tensors inputs, int64_t frame,
                                  headwater_tensors *outputs);

/// Queues a copy of each source to its target, on the host or the device. A
/// NULL target is skipped.
headwater_error *headwater_copy(headwater_session *session,
                                headwater_tensors sources,
                                void *const *targets);

headwater_error *headwater_wait(headwater_session *session);

/// Gives back the memory of temporaries, and of all frames but the `kept` ones.
headwater_error *headwater_release_memory(headwater_session *session,
                                          const int64_t *kept, size_t count);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*, readability-*)

#endif // HEADWATER_HEADWATER_H
