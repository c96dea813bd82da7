// The driver of --simplify, constant folding, and the ops without results.

#include "Patterns.h"

#include "headwater/Interpreter/Interpreter.h"

#include "mlir/IR/Dominance.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace headwater {
#define GEN_PASS_DECL_SIMPLIFYPASS
#define GEN_PASS_DEF_SIMPLIFYPASS
#include "Simplify/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

namespace {
class RulePattern : public RewritePattern {
public:
  RulePattern(MLIRContext *context, StringRef root, unsigned benefit,
              Rules::Rule rule)
      : RewritePattern(root, benefit, context), rule(std::move(rule)) {}
  RulePattern(MLIRContext *context, unsigned benefit, Rules::Rule rule)
      : RewritePattern(MatchAnyOpTypeTag(), benefit, context),
        rule(std::move(rule)) {}

  LogicalResult matchAndRewrite(Operation *op,
                                PatternRewriter &rewriter) const override {
    if (op->getNumResults() != 1 || !isa<GraphDialect>(op->getDialect()) ||
        isa<OpaqueOp>(op) || op->getNumRegions())
      return failure();
    GraphBuilder b(op, rewriter.getListener());
    Value replacement = rule(b, op);
    if (!replacement)
      return failure();
    rewriter.replaceOp(op, replacement);
    return success();
  }

private:
  Rules::Rule rule;
};
} // namespace

void Rules::add(StringRef root, Rule rule) {
  MLIRContext *context = patterns.getContext();
  if (root.empty())
    patterns.add<RulePattern>(context, --benefit, std::move(rule));
  else
    patterns.add<RulePattern>(context, root, --benefit, std::move(rule));
}

static Value broadcastSplat(GraphBuilder &b, ConstantOp op) {
  DenseElementsAttr value = op.getValue();
  if (op.getType().getRank() == 0 || !value.isSplat() || value.empty())
    return {};
  auto scalarType = RankedTensorType::get({}, value.getElementType());
  return b.broadcast(b.constant(value.resizeSplat(scalarType)),
                     op.getType().getShape(), {});
}

static Value foldExtents(GraphBuilder &b, ExtentOp op) {
  if (!getConstants(op.getValues()))
    return {};
  return b.reshape(b.extents(op.getValues()), op.getType().getShape());
}

static Value fold(GraphBuilder &b, Operation *op) {
  // Larger arrays are cheaper to compute in a kernel than to store.
  constexpr int64_t maxElements = 4096;
  if (op->getNumOperands() == 0 || isa<BroadcastOp>(op))
    return {};
  DenseElementsAttr value = foldConstants(op, maxElements);
  return value ? b.constant(value) : Value();
}

/// Erases the requirements, guards and counts that are idle or repeated.
static bool pruneHostOps(Block &block) {
  DenseSet<Extent> mentioned;
  auto mention = [&](Extent extent) {
    extent.walkSymbols([&](Extent symbol) { mentioned.insert(symbol); });
  };
  if (!block.getOps<ReadExtentOp>().empty())
    block.walk([&](Operation *op) {
      if (!isa<ReadExtentOp>(op))
        walkExtents(op, mention);
    });

  DenseSet<Extent> required;
  DenseSet<Value> assumed;
  bool changed = false;
  for (Operation &op : llvm::make_early_inc_range(block)) {
    bool isIdle = false;
    if (auto require = dyn_cast<RequireOp>(op)) {
      Extent difference = require.getLhs() - require.getRhs();
      isIdle = difference == 0 || !required.insert(difference).second;
    } else if (auto assume = dyn_cast<AssumeOp>(op)) {
      isIdle = getSplat(assume.getCondition()) == 1 ||
               !assumed.insert(assume.getCondition()).second;
    } else if (auto read = dyn_cast<ReadExtentOp>(op)) {
      isIdle = !mentioned.contains(read.getCount());
    }
    if (isIdle)
      op.erase();
    changed |= isIdle;
  }
  return changed;
}

namespace {
struct Simplify : headwater::impl::SimplifyPassBase<Simplify> {
  LogicalResult initialize(MLIRContext *context) override {
    RewritePatternSet set(context);
    Rules rules(set);
    rules.add(broadcastSplat);
    rules.add(foldExtents);
    addPointwiseRules(rules);
    addMovementRules(rules);
    addIndexingRules(rules);
    addWindowRules(rules);
    addReductionRules(rules);
    rules.addGeneric(fold);
    patterns = std::move(set);
    return success();
  }

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal())
        simplify(function);
  }

  /// Merging duplicates can let more rules fire, and the reverse.
  void simplify(func::FuncOp function) {
    auto config =
        GreedyRewriteConfig()
            .setUseTopDownTraversal()
            .setRegionSimplificationLevel(GreedySimplifyRegionLevel::Disabled);
    IRRewriter rewriter(&getContext());
    for (bool changed = true; changed;) {
      // Every rule keeps the meaning, so stopping short of a fixed point is
      // harmless.
      (void)applyPatternsGreedily(function, patterns, config);
      DominanceInfo dominance;
      eliminateCommonSubExpressions(rewriter, dominance, function, &changed);
      changed |= pruneHostOps(function.front());
    }
  }

  FrozenRewritePatternSet patterns;
};
} // namespace
