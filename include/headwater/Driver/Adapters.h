// Low-rank adapters among a model's weights. Entries.h names them.

#ifndef HEADWATER_DRIVER_ADAPTERS_H
#define HEADWATER_DRIVER_ADAPTERS_H

#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Runtime/Entries.h"
#include "headwater/Runtime/Tensor.h"

#include <absl/status/statusor.h>

namespace headwater {

/// Puts in the place of each adapter the matrix that it stands for. What
/// `weights` lacks for that comes from `model`.
absl::Status foldAdapters(NamedTensors &weights, graph::Model model);

} // namespace headwater

#endif // HEADWATER_DRIVER_ADAPTERS_H
