// Writes each op of a model as standard nodes.

#ifndef HEADWATER_LIB_ONNX_EXPORT_EXPORTER_H
#define HEADWATER_LIB_ONNX_EXPORT_EXPORTER_H

#include "Emitter.h"

#include "headwater/Dialect/Graph/Model.h"

#include "llvm/ADT/StringSet.h"

namespace headwater::graph {
class GraphBuilder;
class LoopOp;
} // namespace headwater::graph

namespace headwater::exporter {

class Exporter : public Emitter {
public:
  /// The protos of opaque nodes are in `fileOpset`. A constant that is named in
  /// `fixedNames` was an initializer, and becomes one again.
  Exporter(int64_t opset, int64_t fileOpset, llvm::StringSet<> fixedNames)
      : Emitter(opset), fileOpset(fileOpset),
        fixedNames(std::move(fixedNames)) {}

  /// Adds the model's arguments, ops and results to the network.
  mlir::LogicalResult emitModel(graph::Model model);

  /// A wire that has the shape of `value`.
  Wire get(mlir::Value value);
  /// A wire that broadcasts to the shape of `value`, as NumPy would do it.
  Wire getCompact(mlir::Value value);
  /// Elements that vary along no axes of `value` but `axes`, in the shape of
  /// those. Null if `value` is not known to be so.
  Wire getAlong(mlir::Value value, AxesRef axes);
  /// `wire` need only broadcast to the shape of `value`.
  void set(mlir::Value value, const Wire &wire) { wires[value] = wire; }

  /// What has been drawn from the stream of `op`, or a null wire to
  /// put it in.
  Wire &getDrawn(mlir::Operation *op, int64_t stream);

  /// What a batch norm has measured, or null wires to put it in.
  struct Moments {
    Wire mean, variance;
  };
  Moments &getMoments(mlir::Operation *op) { return moments[op]; }

  int64_t getFileOpset() const { return fileOpset; }

private:
  mlir::LogicalResult emitBlock(mlir::Block &block);
  void addOutput(const Wire &wire, llvm::StringRef name);
  mlir::LogicalResult emitOp(mlir::Operation *op);
  mlir::LogicalResult emitLoop(graph::LoopOp op);
  Wire emitPrimitive(mlir::Operation *op);
  Wire emitRandom(mlir::Operation *op);

  int64_t fileOpset;
  llvm::StringSet<> fixedNames;
  llvm::DenseMap<mlir::Value, Wire> wires;
  llvm::DenseMap<std::tuple<int64_t, Extent, mlir::Attribute>, Wire> drawn;
  llvm::DenseMap<mlir::Operation *, Moments> moments;
};

/// Leaves in a model only ops that are used, and that the exporter writes well.
void prepare(graph::Model model, int64_t fileOpset, int64_t opset);

// These give a quicker form of an op, or null.
mlir::Value convolveByProducts(graph::GraphBuilder &b, graph::ConvKernelOp op);
mlir::Value convolveByTiles(graph::GraphBuilder &b, graph::ConvOp op);
mlir::Value convolveWithMirror(graph::GraphBuilder &b,
                               graph::ConvTransposeOp op);
mlir::Value cutWeight(graph::GraphBuilder &b, graph::SliceOp op);
mlir::Value multiplyPieces(graph::GraphBuilder &b, graph::MatMulOp op);
mlir::Value reducePieces(graph::GraphBuilder &b, graph::ReduceOp op);
mlir::Value interleaveTerms(graph::GraphBuilder &b, graph::AddOp sum);
mlir::Value takePhase(graph::GraphBuilder &b, graph::SliceOp op);
mlir::Value sumOverHeads(graph::GraphBuilder &b, graph::ReduceOp op);

DType dtypeOf(mlir::Value value);

/// Begins an error that names the node of `op`.
mlir::InFlightDiagnostic refuse(mlir::Operation *op);

// Some nodes take in the ops that follow them, as Gemm does its bias. Those ops
// emit the node again, and the first one is dropped since nothing reads it.
// These `fuse` functions return null if `op` does not end such a node.

Wire emitPointwise(Exporter &e, mlir::Operation *op);
/// The error function, in any float type.
Wire emitErf(Emitter &e, const Wire &x);

Wire emitGather(Exporter &e, graph::GatherOp op);
Wire emitScatter(Exporter &e, graph::ScatterOp op);

Wire emitMatMul(Exporter &e, graph::MatMulOp op);
Wire fuseGemmBias(Exporter &e, graph::MatMulOp op, mlir::Value bias);
/// sum(lhs * rhs) over `axes`, which stay if `keepAxes`.
Wire emitSumOfProducts(Emitter &e, const Wire &lhs, const Wire &rhs,
                       AxesRef axes, bool keepAxes);

/// The convolutions, unless they are in float64.
Wire emitConvolution(Exporter &e, mlir::Operation *op, const Wire &bias = {});

/// Gelu, dropout, softmax, normalize and cross-entropy. Sets the results.
void emitComposite(Exporter &e, mlir::Operation *op);
/// `shift` may be null.
Wire fuseNormalize(Exporter &e, mlir::Value scaled, mlir::Value shift);

/// Whether `value` is normalized along all axes of [batch, channel, ...] but
/// the channels.
bool isBatchNormalized(mlir::Value value);
/// Whether a BatchNormalization node can stand for `op`.
bool isBatchNorm(const Emitter &e, graph::NormalizeOp op);
/// The result and the inverse.
llvm::SmallVector<Wire, 2> emitBatchNorm(Exporter &e, graph::NormalizeOp op);
Wire fuseBatchNorm(Exporter &e, graph::NormalizeOp op, const Wire &scale,
                   const Wire &shift);
Wire fuseNormalizedSum(Exporter &e, graph::ReduceOp op);

/// Writes a `graph.opaque` or a `graph.node` back from its proto.
mlir::LogicalResult emitVerbatim(Exporter &e, mlir::Operation *op);
/// Keeps the names inside the subgraphs of such an op from outer tensors.
void reserveInnerNames(Network &network, mlir::Operation *op);
/// Whether the op's proto means the same in both opsets.
bool isUnchangedBetween(mlir::Operation *op, int64_t fileOpset, int64_t opset);

} // namespace headwater::exporter

#endif // HEADWATER_LIB_ONNX_EXPORT_EXPORTER_H
