#include "LossTerms.h"

#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Dialect/Plan/Plan.h"
#include "headwater/Dialect/Plan/Ranks.h"
#include "headwater/Runtime/Entries.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_SHARECOUNTSPASS
#define GEN_PASS_DEF_SHARECOUNTSPASS
#include "Loss/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Adds the function `count`, which adds what `main` counts to the totals.
static void splitOffCounting(Model main, ArrayRef<Model::Result> counts,
                             bool overRanks) {
  // What the counts do not need is dead in the copy.
  IRMapping mapping;
  Model counter(main.getFunction().clone(mapping));
  counter.getFunction().setName(kCountEntry);
  main.getFunction()->getParentOfType<ModuleOp>().push_back(
      counter.getFunction());

  GraphBuilder b(counter.getReturn());
  SmallVector<Value> terms =
      llvm::map_to_vector(counts, [&](const Model::Result &count) {
        return mapping.lookup(count.value);
      });
  if (overRanks)
    terms = plan::Collectives(counter.getBody()).add(b, plan::kSum, terms);
  llvm::StringMap<BlockArgument> totals = indexArguments(counter);
  SmallVector<Model::Result> results(counts);
  for (auto [result, term] : llvm::zip_equal(results, terms))
    result.value = b(totals[result.updates]) + b(term);
  counter.setResults(results);
}

namespace {
struct ShareCounts : headwater::impl::ShareCountsPassBase<ShareCounts> {
  using Base::Base;

  void runOnOperation() override {
    Model model = Model::get(getOperation());
    FailureOr<Model::Result> loss = findOutput(model, "");
    if (failed(loss))
      return signalPassFailure();
    // A later pass reports the node that gives a value of unknown type.
    if (isa<ArrayType>(loss->value.getType()))
      share(model);
  }

  void share(Model model) {
    GraphBuilder b(model.getReturn());
    Value share;
    if (ranks)
      share = model.addArguments(
          {{std::string(kShareInput), ArrayType::get({}, b.getF32Type())}})[0];
    auto scale = [&](Array value) {
      return share ? value * b.cast(share, elementTypeOf(value)) : value;
    };

    SmallVector<Model::Result> counts;
    DenseMap<Value, Value> totals;
    auto getTotal = [&](Value count) {
      Value &total = totals[count];
      if (total)
        return total;
      std::string name =
          std::string(kCountPrefix) + std::to_string(counts.size() + 1);
      Array own = scale(b.cast(b.reshape(count, {}), b.getF64Type()));
      counts.push_back({name + "_new", own, name});
      return total = model.addArguments(
                 {{name, own.getType(), Role::Optimizer}})[0];
    };
    LossTerms terms(model);
    auto getWhole = [&](const LossTerms::Divisors &divisors) {
      return terms.getWhole(divisors.back(), getTotal);
    };
    SmallVector<Model::Result> results = model.getResults();
    for (Model::Result &result : results)
      if (result.updates.empty())
        result.value = scale(
            b(weigh ? terms.getShare(result.value, getWhole) : result.value));
    if (terms.inexact)
      emitWarning(terms.inexact->getLoc())
          << "the loss is no sum or mean over the rows, so each micro-batch or "
             "rank computes its own, and those are averaged";
    if (terms.ambiguous)
      emitWarning(terms.ambiguous->getLoc())
          << "with a fixed batch size of 1, a sum over the rows cannot be told "
             "from their mean, and is taken for the mean";
    if (!batches)
      results.append(counts);
    model.setResults(results);
    if (batches && weigh)
      splitOffCounting(model, counts, ranks);
  }
};
} // namespace
