// All that a run needs in order to go on, in one .safetensors file. Ranks that
// shard their state each put another beside it.

#ifndef HEADWATER_RUNTIME_TRAINING_CHECKPOINT_H
#define HEADWATER_RUNTIME_TRAINING_CHECKPOINT_H

#include "headwater/Runtime/Tensor.h"

#include <absl/status/statusor.h>

#include <optional>

namespace headwater {

class Session;
class TensorFile;
struct StateInfo;

/// Where a run stands. It is stored as the file's metadata.
struct Manifest {
  /// The steps done, skipped ones included.
  uint64_t step = 0;
  /// Session::getCallCount, on which dropout depends.
  uint64_t calls = 0;

  /// How the rows are drawn. A step's batch is that of all ranks.
  uint64_t seed = 0;
  uint64_t rows = 0;
  uint64_t batchSize = 0;
  bool shuffle = false;
  uint64_t ranks = 1;
  /// The rows drawn so far, in all epochs. Without it, all steps had this
  /// batch size.
  std::optional<uint64_t> position;
  /// A checksum of each weight that is not trained, and so not stored.
  std::map<std::string, uint64_t> fixedWeights;

  bool operator==(const Manifest &) const = default;
};

struct Checkpoint {
  Manifest manifest;
  /// The weights that training updates, and the optimizer's state.
  NamedTensors states;
  /// For each rank, its shards of the other states.
  std::vector<NamedTensors> shards;
};

/// The file that holds the checkpoint of a folder.
std::string getCheckpointPath(const std::string &folder);

/// Makes the folder, and says whether a checkpoint can be written there.
absl::Status createCheckpointFolder(const std::string &folder);

/// Whether a state adds up micro-batches, and so is zero between steps.
bool isRunningSum(const StateInfo &state);

/// Whether `file` is a checkpoint, in which the tensor `name` is no weight.
bool holdsOptimizerState(const TensorFile &file, std::string_view name);

/// Every rank must call this. The new checkpoint replaces the old in one step,
/// so that a failure keeps that one.
absl::Status saveCheckpoint(Session &session, const std::string &folder,
                            Manifest manifest);

absl::StatusOr<Checkpoint> readCheckpoint(const std::string &path);

/// Gives the session its part of the states, however they were sharded. If they
/// do not fit, none is written; the error does not name the checkpoint.
absl::Status restoreStates(Session &session, const Checkpoint &checkpoint);

/// Gives the session its part of Adam's state from another trainer, and says
/// whether it has. Weights share a count of steps, so each one that the session
/// trains must have moments there.
absl::StatusOr<bool> inheritMoments(Session &session,
                                    const NamedTensors &states);

} // namespace headwater

#endif // HEADWATER_RUNTIME_TRAINING_CHECKPOINT_H
