// The file in which ONNX Runtime's training API keeps weights.

#ifndef HEADWATER_LIB_ONNX_ARTIFACTS_CHECKPOINT_H
#define HEADWATER_LIB_ONNX_ARTIFACTS_CHECKPOINT_H

#include "../ModelWriter.h"

#include <absl/status/statusor.h>

namespace headwater::ort {

template <typename Weight>
struct Checkpoint {
  std::vector<Weight> trained, frozen;
  /// Adam's two running means, under their weights' names, and the count of
  /// steps behind them. These are read, but not written.
  std::vector<Weight> means = {}, variances = {};
  int64_t steps = 0;
};

/// Each tensor refers to its elements as external data of a model beside the
/// checkpoint, so that they are checked and mapped as any others are.
absl::StatusOr<Checkpoint<onnx::TensorProto>>
readCheckpoint(const std::string &path);

/// Weights that a FlatBuffer cannot hold go to `path`.data.
absl::Status addCheckpoint(OutputFiles &files,
                           const Checkpoint<Initializer> &checkpoint,
                           const std::string &path);

} // namespace headwater::ort

#endif // HEADWATER_LIB_ONNX_ARTIFACTS_CHECKPOINT_H
