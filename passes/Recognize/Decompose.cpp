// Replaces composites by what they mean.

#include "headwater/Dialect/Graph/Decompose.h"
#include "Recognize/LibraryAttention.h"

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

static bool isGeneralAttention(Operation *op, int64_t maxHeadSize,
                               bool onlyHalf) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<AttentionOp, AttentionGradOp>([&](auto attention) {
        return attention.getMask() || attention.getKeep() ||
               attention.getZeroEmptyRows() ||
               (onlyHalf && !isHalf(attention.getQuery())) ||
               (attention.getBias() && mayHide(attention.getBias())) ||
               findLibraryObstacle(attention.getQuery(), attention.getValue(),
                                   maxHeadSize);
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
    if (ops == "general-attention")
      return isGeneralAttention(op, maxHeadSize, onlyHalf);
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
