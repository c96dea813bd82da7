// Replaces composites by what they mean.

#include "headwater/Dialect/Graph/Decompose.h"
#include "Recognize/LibraryAttention.h"
#include "headwater/Dialect/Graph/Names.h"

#include "mlir/IR/PatternMatch.h"
#include "mlir/Pass/Pass.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

namespace headwater {
#define GEN_PASS_DECL_DECOMPOSEPASS
#define GEN_PASS_DEF_DECOMPOSEPASS
#include "Recognize/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Whether the library would draw a mask for sequences of one query, as in a
/// classifier's last layer. cuDNN's gradients are then wrong.
template <typename Op>
static bool dropsForOneQuery(Op attention) {
  auto lengths = attention.getMaxLengths();
  return attention.getDropoutStream() &&
         (lengths ? lengths->front() : shapeOf(attention.getQuery())[1]) == 1;
}

/// The usual part of the runtime's `TiledAttention::suits`. What that refuses
/// beyond this is right too, but slow.
template <typename Op>
static bool suitsTiledKernels(Op attention) {
  constexpr int64_t largestHead = 64;
  ArrayRef<Extent> query = shapeOf(attention.getQuery()),
                   value = shapeOf(attention.getValue());
  return !attention.getBias() && !attention.getAlibiSlopes() &&
         isProvablyAtMost(max(query[3], value[3]), largestHead);
}

static bool isGeneralAttention(Operation *op, int64_t maxHeadSize,
                               bool onlyHalf, bool tiled) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<AttentionOp, AttentionGradOp>([&](auto attention) {
        return attention.getMask() || attention.getKeep() ||
               attention.getFirstKeys() || attention.getZeroEmptyRows() ||
               (onlyHalf && !isHalf(attention.getQuery())) ||
               (attention.getBias() && mayHide(attention.getBias())) ||
               (dropsForOneQuery(attention) &&
                !(tiled && suitsTiledKernels(attention))) ||
               findLibraryObstacle(typeOf(attention.getQuery()),
                                   typeOf(attention.getValue()), maxHeadSize);
      })
      .Default(false);
}

namespace {

/// Lists the ops that a builder creates.
struct Recorder : OpBuilder::Listener {
  void notifyOperationInserted(Operation *op, OpBuilder::InsertPoint) override {
    ops.push_back(op);
  }
  SmallVector<Operation *> ops;
};

struct Decompose : headwater::impl::DecomposePassBase<Decompose> {
  using Base::Base;

  bool isChosen(Operation *op) {
    if (!nodes.empty() && !comesFromAny(op, nodes))
      return false;
    if (ops == "general-attention")
      return isGeneralAttention(op, maxHeadSize, onlyHalf, tiled);
    if (isa<AttentionOp, AttentionGradOp>(op))
      return ops != "all-but-attention";
    return op->hasTrait<Composite>() && ops != "attention";
  }

  void runOnOperation() override {
    constexpr StringRef choices[] = {"all", "attention", "general-attention",
                                     "all-but-attention"};
    if (!llvm::is_contained(choices, ops.getValue())) {
      getOperation().emitError()
          << "cannot decompose '" << ops << "': choose one of "
          << llvm::join(ArrayRef(choices), ", ");
      return signalPassFailure();
    }

    SmallVector<Operation *> pending;
    getOperation().walk([&](Operation *op) {
      if (isChosen(op))
        pending.push_back(op);
    });
    while (!pending.empty()) {
      Operation *op = pending.pop_back_val();
      Recorder created;
      GraphBuilder b(op, &created);
      op->replaceAllUsesWith(decompose(b, op));
      op->erase();
      for (Operation *part : llvm::reverse(created.ops)) {
        if (part->use_empty())
          part->erase();
        else if (isChosen(part))
          pending.push_back(part);
      }
    }
  }
};

} // namespace
