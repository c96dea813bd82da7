// A fusion's values, as functions from a position to an element.

#ifndef HEADWATER_CODEGEN_EMIT_ELEMENTS_H
#define HEADWATER_CODEGEN_EMIT_ELEMENTS_H

#include "Arithmetic.h"
#include "headwater/Codegen/Kernel.h"
#include "headwater/Dialect/Plan/Locality.h"

namespace headwater::codegen {

using plan::countOf;

/// The part of a kernel that all schedules share. A schedule decides which
/// positions a thread visits, and asks for the elements there. Each is computed
/// once, in the outermost loop that knows its position.
class Elements {
public:
  Elements(plan::FusionOp fusion, const Machine &machine,
           mlir::ModuleOp module);

  /// A scalar if the lanes cannot differ.
  Reg get(mlir::Value value, const Index &position);
  /// With as many lanes as the position has.
  Reg getSpread(mlir::Value value, const Index &position);

  /// Gives an element that the schedule has computed itself, and that is the
  /// only one of `value` that it will ask for until `unpinAll`.
  void pin(mlir::Value value, Reg element) { pinned[value] = element; }
  void unpinAll() { pinned.clear(); }

  mlir::OperandRange getResults() const;
  Place getOutput(unsigned result, const Index &position);
  void store(unsigned result, const Index &position, Reg value);

  /// Makes an argument of an offset, and keeps what is known of its alignment.
  Index passOffset(Extent offset);

  /// Where a gather reads or a scatter writes.
  struct Target {
    Index position;
    /// Null if the index is known to be in range.
    Reg isInside;
  };
  /// Given the position in a gather's result or a scatter's updates. Fails if
  /// the lanes have indices of their own.
  template <typename Op>
  std::optional<Target> locate(Op op, mlir::Value moved,
                               const Index &position) {
    return locate(op, op.getIndices(), op.getInputAxes(), op.getIndexAxes(),
                  op.getBounds(), graph::shapeOf(moved), position);
  }

  /// The position in a reduction's input of the element `reduced` of those that
  /// make up the result's element `kept`.
  std::optional<Index> locate(graph::ReduceOp op, const Index &kept,
                              const Index &reduced);

  /// Calls `get` on the first lane of each position, in a loop over the lanes.
  /// This is the slow way out where lanes are not evenly spaced.
  Reg getByLane(mlir::Type type, const Index &position,
                llvm::function_ref<Reg(const Index &)> get);

  /// Writes such loops out, which pays where each lane's coordinates then are
  /// constants.
  void unrollLanes() { unrollsLanes = true; }

  EmittedKernel finish(Extent blocks, unsigned threads);

  plan::FusionOp fusion;
  const Machine &machine;
  KernelBuilder b;
  IndexAlgebra indices;
  CachePlan caches;

private:
  /// These give a null value if they cannot do all lanes at once.
  Reg compute(mlir::Operation *op, const Index &position);
  Reg compute(graph::BroadcastOp op, const Index &position);
  Reg compute(graph::TransposeOp op, const Index &position);
  Reg compute(graph::SliceOp op, const Index &position);
  Reg compute(graph::PadOp op, const Index &position);
  Reg compute(graph::ConcatOp op, const Index &position);
  Reg compute(graph::GatherOp op, const Index &position);
  Reg compute(graph::ReduceOp op, const Index &position);
  Reg compute(graph::MatMulOp op, const Index &position);
  /// No vector may straddle two pieces. `coordinate` is that along the axis.
  Reg computeAsRoll(graph::ConcatOp op, const Index &position,
                    const Index &coordinate);

  Reg compareToIota(mlir::Operation *op, llvm::ArrayRef<Reg> operands);
  Reg load(mlir::BlockArgument input, const Index &position);
  Reg getRemapped(mlir::Operation *op, const Index &position,
                  llvm::ArrayRef<Extent> strides, Extent offset = 0);
  Reg accumulate(graph::Reduction kind, mlir::Type type, Extent length,
                 unsigned lanes, unsigned unroll,
                 llvm::function_ref<Reg(const Index &)> get);

  /// The coordinates `start`, `start + step`, ... along an axis.
  struct Window {
    Extent start, size;
    int64_t step = 1;
    /// Whether most warps have a thread inside.
    bool isInMostWarps = false;

    /// Whether each vector is wholly inside or wholly outside.
    bool splitsNoVector(const Index &coordinate) const;
  };
  using Piece = std::pair<mlir::Value, Window>;
  /// Loads a row's elements from that one of the `pieces` which holds the
  /// `coordinate`. They are inputs, in order, and split no vector.
  Reg loadFromPieces(llvm::ArrayRef<Piece> pieces, const Index &row,
                     const Index &coordinate);
  /// Calls `inside` with the coordinate within the window if all lanes are in
  /// it, and otherwise `outside`.
  Reg branchOn(const Index &coordinate, const Window &window,
               llvm::function_ref<Reg(const Index &)> inside,
               llvm::function_ref<Reg()> outside);
  Reg getByLane(mlir::Value value, const Index &position);

  std::optional<Target>
  locate(mlir::Operation *op, mlir::ValueRange indexValues,
         llvm::ArrayRef<int64_t> inputAxes, llvm::ArrayRef<int64_t> indexAxes,
         graph::Bounds bounds, llvm::ArrayRef<Extent> shape,
         const Index &position);
  Target getCoordinate(mlir::Operation *op, Reg index, Extent size,
                       graph::Bounds bounds);
  /// A thread reports its fault only at its end, since later loads would have
  /// to wait for a store.
  void faultUnless(Reg holds, mlir::Operation *op);
  void reportFault();

  llvm::DenseMap<mlir::Value, llvm::SmallVector<std::pair<Index, Reg>, 1>>
      known;
  llvm::DenseMap<mlir::Value, Reg> pinned;
  /// The position that each element of an iota holds.
  llvm::DenseMap<mlir::Value, Index> iotas;
  llvm::SmallVector<mlir::Operation *> faultingOps;
  /// The number of the op that has failed, from 1 on.
  Place fault;
  bool unrollsLanes = false;
};

/// Whether the pieces are slices of one array, with equal and positive steps.
bool isRoll(graph::ConcatOp op);

/// The n of `iota < n`, if the op is that.
std::optional<int64_t> getIotaBound(mlir::Operation *op);

} // namespace headwater::codegen

#endif // HEADWATER_CODEGEN_EMIT_ELEMENTS_H
