// The sizes that one batch gives a model.

#ifndef HEADWATER_INTERPRETER_EXAMPLE_H
#define HEADWATER_INTERPRETER_EXAMPLE_H

#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Runtime/Tensor.h"

#include "llvm/ADT/StringMap.h"

#include <cmath>

namespace headwater {

class Interpreter;

/// Binds the inputs that `batch` has, converted as the runtime would. Data that
/// does not fit is left out, and is the runtime's to report.
void bindBatch(Interpreter &interpreter, graph::Model model,
               const NamedTensors &batch);

/// Adds to `sizes` the symbols and counts of `model` that it lacks, as far as
/// `batch` decides them. A count that would take the interpreter more than
/// `patience` elements gets its upper bound instead, if it has one. Returns
/// false if it has none and is so costly that the search ends there.
bool findSizes(graph::Model model, const NamedTensors &batch,
               llvm::StringMap<int64_t> &sizes, double patience = INFINITY);

} // namespace headwater

#endif // HEADWATER_INTERPRETER_EXAMPLE_H
