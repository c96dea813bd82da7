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
#define GEN_PASS_DECL_WEIGHLOSSPASS
#define GEN_PASS_DEF_WEIGHLOSSPASS
#include "Loss/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Calls `rewrite` on the model's loss, unless that has an unknown type: it
/// then comes from a node that a later pass will report.
static LogicalResult rewriteLoss(ModuleOp module,
                                 function_ref<void(Model, Value)> rewrite) {
  Model model = Model::get(module);
  FailureOr<Model::Result> loss = findOutput(model, "");
  if (succeeded(loss) && isa<ArrayType>(loss->value.getType()))
    rewrite(model, loss->value);
  return loss;
}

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
    if (failed(rewriteLoss(getOperation(),
                           [&](Model model, Value) { share(model); })))
      signalPassFailure();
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
    LossTerms terms(model, [&](Value count) {
      std::string name =
          std::string(kCountPrefix) + std::to_string(counts.size() + 1);
      Array own = scale(b.cast(b.reshape(count, {}), b.getF64Type()));
      counts.push_back({name + "_new", own, name});
      return model.addArguments({{name, own.getType(), Role::Optimizer}})[0];
    });
    SmallVector<Model::Result> results = model.getResults();
    for (Model::Result &result : results)
      if (result.updates.empty())
        result.value =
            scale(b(weigh ? terms.getShare(result.value) : result.value));
    if (terms.inexact)
      emitWarning(terms.inexact->getLoc())
          << "the loss is no sum or mean over the rows, so each micro-batch or "
             "rank computes its own, and those are averaged";
    if (!batches)
      results.append(counts);
    model.setResults(results);
    if (batches && weigh)
      splitOffCounting(model, counts, ranks);
  }
};

struct WeighLoss : headwater::impl::WeighLossPassBase<WeighLoss> {
  void runOnOperation() override {
    if (failed(rewriteLoss(getOperation(), weigh)))
      signalPassFailure();
  }

  static void weigh(Model model, Value loss) {
    // Only the counts are wanted, and the rest is dead.
    LossTerms terms(model, [](Value count) { return count; });
    terms.getShare(loss);

    GraphBuilder b(model.getReturn());
    auto toScalar = [&](Value value) {
      return b.cast(b.reshape(value, {}), b.getF32Type());
    };
    Value weight = terms.totals.size() == 1 ? terms.totals.front().first
                   : terms.totals.empty()   ? Value(b.extent(1))
                                            : Value(b.extent(terms.rows));

    auto getTermsOf = [&](Value chosen) {
      for (auto &[count, total] : terms.totals)
        total = count == chosen ? count : Value();
      return b.reshape(toScalar(terms.getShare(loss)), {1});
    };
    Array sums = getTermsOf({});
    SmallVector<Value> parts = {sums}, counts = {b.splatLike(1, sums)};
    for (Value count : llvm::to_vector(llvm::make_first_range(terms.totals))) {
      parts.push_back(getTermsOf(count) - sums);
      counts.push_back(b.reshape(toScalar(count), {1}));
    }
    model.setResults({{std::string(kLossOutput), toScalar(loss)},
                      {std::string(kLossWeightOutput), toScalar(weight)},
                      {std::string(kLossPartsOutput), b.concat(parts, 0)},
                      {std::string(kLossCountsOutput), b.concat(counts, 0)}});
  }
};
} // namespace
