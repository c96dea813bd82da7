// The rewrites of --simplify, and how they are written.

#ifndef HEADWATER_PASSES_SIMPLIFY_PATTERNS_H
#define HEADWATER_PASSES_SIMPLIFY_PATTERNS_H

#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Reshape.h"

#include "mlir/IR/PatternMatch.h"

namespace headwater::graph {

/// Rewrites of ops with one result. A rule returns the value that replaces it,
/// or null, in which case it has built nothing. Rules are tried in order.
class Rules {
public:
  using Rule = std::function<mlir::Value(GraphBuilder &, mlir::Operation *)>;

  explicit Rules(mlir::RewritePatternSet &patterns) : patterns(patterns) {}

  template <typename Op>
  void add(mlir::Value (*rule)(GraphBuilder &, Op)) {
    add(Op::getOperationName(), [rule](GraphBuilder &b, mlir::Operation *op) {
      return rule(b, llvm::cast<Op>(op));
    });
  }

  /// A rule for every op.
  void addGeneric(Rule rule) { add("", std::move(rule)); }

private:
  void add(llvm::StringRef root, Rule rule);

  mlir::RewritePatternSet &patterns;
  unsigned benefit = 1000;
};

void addPointwiseRules(Rules &rules);
void addMovementRules(Rules &rules);
void addIndexingRules(Rules &rules);
void addWindowRules(Rules &rules);
void addReductionRules(Rules &rules);

/// The groups of the reshape that gives `value`, if it merges some axes and
/// does nothing else.
std::optional<llvm::SmallVector<ReshapeGroup>> matchFlatten(mlir::Value value);

/// The position of `value` in `list`.
inline int64_t indexOf(llvm::ArrayRef<int64_t> list, int64_t value) {
  return llvm::find(list, value) - list.begin();
}

} // namespace headwater::graph

#endif // HEADWATER_PASSES_SIMPLIFY_PATTERNS_H
