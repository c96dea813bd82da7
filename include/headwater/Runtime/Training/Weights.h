// Files of weights: those that a program starts from, and those that it leaves.

#ifndef HEADWATER_RUNTIME_TRAINING_WEIGHTS_H
#define HEADWATER_RUNTIME_TRAINING_WEIGHTS_H

#include "headwater/Runtime/IO/TensorFile.h"

#include <absl/functional/function_ref.h>

namespace headwater {

/// The key of a file's metadata that says where its weights come from, and its
/// values for those of `headwater compile` and for trained ones.
inline constexpr const char *kWeightsKey = "headwater_weights";
inline constexpr const char *kFirstWeights = "1", *kTrainedWeights = "trained";

using NameFilter = absl::FunctionRef<bool(std::string_view)>;

/// The weights of a file, which may be a checkpoint, but for the `known` ones.
absl::StatusOr<NamedTensors> readWeights(const TensorFile &file,
                                         NameFilter known);

/// Fails if the file has an adapter that is no state of the program. That would
/// train without it, and `merge` would then add it.
absl::Status checkAdapters(const TensorFile &file, NameFilter isState);

absl::Status writeTrainedWeights(const std::string &path,
                                 const NamedTensors &weights);

} // namespace headwater

#endif // HEADWATER_RUNTIME_TRAINING_WEIGHTS_H
