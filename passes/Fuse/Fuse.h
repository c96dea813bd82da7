// The steps of --fuse, in order.

#ifndef HEADWATER_PASSES_FUSE_FUSE_H
#define HEADWATER_PASSES_FUSE_FUSE_H

#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Reshape.h"
#include "headwater/Dialect/Plan/Locality.h"

#include "llvm/ADT/SetVector.h"

namespace headwater::fuse {

using graph::Extent;
using plan::countOf;

struct Options {
  bool gpu = false;
  bool remarks = false;
  bool separate = false;
};

/// Whether the op is a scatter that works in the memory of its input.
bool scattersInPlace(mlir::Operation *op, const Options &options);

/// Rewrites the ops that no single kernel would do well.
void prepare(mlir::Block &body, const Options &options);

/// The part of `prepare` that rewrites reductions.
void splitReductions(mlir::Block &body, const Options &options);

/// Makes a broadcast of each array that is needed in memory, and that is the
/// same for all samples.
void computePeriodsOnce(mlir::Block &body);

/// Spares a GPU the checks and the atomics that known indices do not need, and
/// the bits that a large table of indices does not.
void prepareTables(mlir::Block &body);

/// Shares out a sort of a few long lines over all of a GPU.
void mergeLongLines(graph::ArgSortOp op);

/// Calls `rewrite` on the ops that are there at the start. It may erase its op.
template <typename Op>
void forEach(mlir::Block &body, llvm::function_ref<void(Op)> rewrite) {
  llvm::for_each(llvm::to_vector(body.getOps<Op>()), rewrite);
}

/// Erases an op with one result, for which `value` then stands.
void replace(mlir::Operation *op, mlir::Value value);

/// Makes a half-precision value float32.
mlir::Value widen(graph::GraphBuilder &b, mlir::Value value);

/// Whether a kernel can hold the op. Any other op needs its operands in memory.
bool isFusible(mlir::Operation *op);

void eraseDeadOps(mlir::Block &body);

/// Moves sums and transposes into each concat that holds a gradient of
/// attention.
void exposeGradientConcats(mlir::Block &body);

/// Lets the kernels that compute the pieces of an array store them where they
/// belong, so that no kernel has to put them together.
void writePiecesInPlace(mlir::Block &body);

/// Who combines the elements of a reduction.
enum class ReductionForm : uint8_t {
  /// One thread, in a loop.
  Serial,
  /// Several threads, over adjacent elements.
  Row,
  /// Several threads, over elements that lie apart.
  Column,
};
ReductionForm getForm(graph::ReduceOp op, const Options &options);

/// Where the values of a function live.
struct Storage {
  /// The ops whose results are computed once. Each starts a kernel, and is
  /// written to memory if another kernel needs it.
  llvm::DenseSet<mlir::Operation *> roots;
  /// The ops that stay outside kernels.
  llvm::DenseSet<mlir::Operation *> outside;

  /// Whether kernels read the value, rather than compute it again.
  bool isStored(mlir::Value value) const;
};
Storage chooseStorage(mlir::Block &body, const Options &options = {});

/// What a kernel's threads walk over.
struct Space {
  llvm::StringRef schedule;
  /// A loop has `rows` elements, and a length of 1.
  Extent rows, length = 1;
  /// The count of the roots that have more than one element for each row.
  std::optional<Extent> stored;
  bool reducesRows = false;
  unsigned partials = 0;
  /// How many runs of rows the partial reductions keep apart.
  Extent batches = 1;
  /// Whether its elements take a loop each.
  bool isSerial = false;

  bool hasRows() const {
    return schedule == plan::kRow || schedule == plan::kColumn;
  }
};

/// How the elements of a root depend on a value.
struct Read {
  mlir::Value value;
  /// As from `getIndependentRows`.
  Extent rows;
  /// The count of the elements that the root visits.
  Extent visited;

  bool isElementwise() const {
    return rows == visited && rows == countOf(value);
  }
};

/// Roots that are computed together, with all that is computed again for them.
struct Kernel {
  /// The kernel of one root.
  Kernel(mlir::Operation *root, const Storage &storage, const Options &options);

  /// Says why the two cannot be one kernel, or nothing if they can.
  llvm::StringRef findObstacle(const Kernel &other,
                               const Options &options) const;
  void absorb(Kernel &&other);

  /// The stored values that come from outside the kernel, in order of use.
  llvm::SetVector<mlir::Value> getInputs() const;

  Space space;
  llvm::SetVector<mlir::Operation *> roots, ops;
  /// Of stored values.
  llvm::SmallVector<Read> reads;
  /// Of whatever another kernel could share the loading of.
  llvm::SmallVector<Read> loads;
  bool updatesState = false;
};

/// A kernel, or an op that stays outside.
struct Step {
  mlir::Operation *op = nullptr;
  std::optional<Kernel> kernel;
};

/// Merges the roots' kernels, and puts all steps in an order in which they can
/// run.
std::vector<Step> formSteps(mlir::Block &body, const Storage &storage,
                            const Options &options);

/// Sorts ops of one block by their place in it.
llvm::SmallVector<mlir::Operation *>
inProgramOrder(llvm::ArrayRef<mlir::Operation *> ops);

} // namespace headwater::fuse

#endif // HEADWATER_PASSES_FUSE_FUSE_H
