// What is done to a model once all its nodes are imported.

#ifndef HEADWATER_LIB_ONNX_IMPORT_FINISH_H
#define HEADWATER_LIB_ONNX_IMPORT_FINISH_H

#include "ModelFile.h"

#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Runtime/Tensor.h"

namespace headwater::onnx_import {

/// A node, and the consecutive ops that it became.
struct WholeNode {
  mlir::Location location;
  std::string opType, proto;
  llvm::SmallVector<mlir::Value> inputs, outputs;
  llvm::SmallVector<std::string> captures;
  std::vector<mlir::Operation *> ops;
};

/// Moves the ops of each node into a `graph.node`, where that can hold them.
void wrapNodes(llvm::ArrayRef<WholeNode> nodes);

/// Erases the ops that neither a result nor a requirement depends on.
void eraseUnused(graph::Model model);

/// Whether at most one axis has an extent other than 1.
inline bool isVector(mlir::Value array) {
  return llvm::count_if(graph::shapeOf(array),
                        [](graph::Extent extent) { return extent != 1; }) <= 1;
}

/// Gives a weight's elements, perhaps misaligned, if they are stored densely.
using ViewElements =
    llvm::function_ref<std::optional<Tensor>(mlir::BlockArgument)>;

/// The parameters whose use or elements show that they are buffers. Comes
/// before the two functions above. `isFolded` says that the exporter rewrites
/// arithmetic, and stores its numbers as it does weights.
llvm::SmallVector<mlir::BlockArgument>
findBuffers(graph::Model model, ViewElements view, bool isFolded);

/// The weights that serve as the mean, variance or deviation of a norm.
llvm::DenseSet<mlir::Value> findStatistics(graph::Model model, bool isFolded);

/// The vectors that do nothing but weigh the log-probabilities in a loss.
llvm::DenseSet<mlir::Value> findLossWeights(graph::Model model,
                                            ViewElements view);

/// The number in every element of `tensor`, if there is one.
std::optional<double> getFill(const Tensor &tensor);

/// Whether `weight` is a mask, a grid of coordinates, a table of sines and
/// cosines of positions, the count in a mean, or not finite.
bool isFixedTable(mlir::BlockArgument weight, ViewElements view);

/// Whether `tensor` has axes, but is one float that was written down and not
/// learned: it has a few digits, as 3 and 1e-5 do, or is one over such a number
/// or over its root.
bool holdsRoundNumber(ModelFile &file, const onnx::TensorProto &tensor,
                      mlir::MLIRContext *context);

/// Whether `weight`, whose elements are all `number`, comes from a formula.
/// Exporters give such a number the axes of an image, or a fixed batch's shape.
bool isNumberWithAxes(mlir::BlockArgument weight, double number);

/// Whether `x` has too many digits to come from a formula.
bool looksLearned(double x);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_FINISH_H
