#include "Gradients.h"

#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Runtime/Entries.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_ACCUMULATEGRADIENTSPASS
#define GEN_PASS_DEF_ACCUMULATEGRADIENTSPASS
#include "Optimizer/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Makes `main` add each of `terms` to a new piece of state, and return only
/// the first.
static SmallVector<Value> accumulate(Model main,
                                     ArrayRef<Model::Result> terms) {
  GraphBuilder b(main.getReturn());
  b.setLoc(NameLoc::get(b.getStringAttr("accumulation")));
  SmallVector<Model::Argument> states;
  for (const Model::Result &term : terms)
    states.push_back(
        {term.name + std::string(kSumSuffix),
         typeOf(term.value).withElementType(getWorkingType(term.value)),
         Role::Optimizer});
  SmallVector<Value> sums = main.addArguments(states);

  SmallVector<Model::Result> results = main.getResults();

  llvm::erase_if(results, [&](const Model::Result &result) {
    return result.updates.empty() && result.name != terms.front().name;
  });
  for (auto [term, state, sum] : llvm::zip(terms, states, sums))
    results.push_back({state.name + "_new",
                       b(sum) + b.cast(term.value, elementTypeOf(sum)),
                       state.name});
  main.setResults(results);
  return sums;
}

/// Keeps a micro-batch that is empty, or whose loss is not finite, from leaving
/// NaN in running statistics.
static void guardUpdates(Model main, Value loss) {
  GraphBuilder b(main.getReturn());
  b.setLoc(NameLoc::get(b.getStringAttr("accumulation")));
  llvm::StringMap<BlockArgument> states = indexArguments(main);
  SmallVector<Model::Result> results = main.getResults();
  Array isFinite;
  for (Model::Result &result : results) {
    BlockArgument state = states.lookup(result.updates);
    if (!state || getRole(state) == Role::Optimizer || !typeOf(state).isFloat())
      continue;
    if (!isFinite)
      isFinite = less(abs(b.sumAll(loss)), INFINITY);
    Array next = b(result.value);
    result.value =
        b.where(isFinite, where(equal(next, next), next, b(state)), state);
  }
  main.setResults(results);
}

namespace {
struct AccumulateGradients
    : headwater::impl::AccumulateGradientsPassBase<AccumulateGradients> {
  void runOnOperation() override {
    Model main = Model::get(getOperation());
    // The gradients come after the outputs, of which only the loss is left.
    SmallVector<Model::Result> terms = {
        *llvm::find_if(main.getResults(),
                       [](auto &result) { return result.updates.empty(); })};
    for (auto [weight, gradient] : findGradients(main))
      terms.push_back(
          {graph::getName(weight) + kGradientSuffix.str(), gradient});
    guardUpdates(main, terms.front().value);
    SmallVector<Value> sums = accumulate(main, terms);

    auto states =
        llvm::filter_to_vector(main.getArguments(), [](auto argument) {
          return getRole(argument) != Role::Input;
        });
    Model update = Model::create(getOperation(), kUpdateEntry);
    IRMapping mapping;
    mapping.map(states, update.addArguments(
                            llvm::map_to_vector(states, describeArgument)));

    SmallVector<Model::Result> results;
    for (auto [term, sum] : llvm::zip(terms, sums))
      results.push_back({term.name, mapping.lookup(sum)});
    GraphBuilder b(update.getReturn());
    for (BlockArgument state : states)
      if (std::string name = graph::getName(state);
          getRole(state) == Role::Optimizer && name != kLossScale)
        results.push_back({name + "_new", b.splatLike(0, state), name});
    update.setResults(results);
  }
};
} // namespace
