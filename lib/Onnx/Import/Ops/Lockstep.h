// Makes all the trips of a Loop at once, where each reduces a slice with bounds
// of its own. PyTorch exports EmbeddingBag so.

#ifndef HEADWATER_LIB_ONNX_IMPORT_OPS_LOCKSTEP_H
#define HEADWATER_LIB_ONNX_IMPORT_OPS_LOCKSTEP_H

#include "Common.h"

namespace headwater::onnx_import {

/// The outputs of a Loop node that carries only counters and sequences that it
/// appends to. Gives nothing for any other, or if the body has other ops than
/// elementwise ones, lookups and branches around the slices.
std::optional<Results> importInLockstep(Node &n);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_OPS_LOCKSTEP_H
