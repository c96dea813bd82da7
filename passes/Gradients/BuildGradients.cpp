// Chooses what to differentiate, and runs the rules from the output back.

#include "Backward.h"
#include "Recognize/Matching.h"

#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Runtime/Entries.h"

#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_BUILDGRADIENTSPASS
#define GEN_PASS_DEF_BUILDGRADIENTSPASS
#include "Gradients/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Erases the ops between `last` and `end` that nothing uses.
static void eraseUnused(Operation *last, Operation *end) {
  for (Operation *op = end->getPrevNode(); op != last;) {
    Operation *previous = op->getPrevNode();
    if (op->use_empty())
      op->erase();
    op = previous;
  }
}

/// In `where(n == 0, 0, x / n)`, the quotient that is not chosen has a gradient
/// of 0, which must not be divided by 0.
static void guardDivisor(DivOp quotient) {
  if (!quotient->hasOneUse() || !quotient.getType().isFloat())
    return;
  OpOperand &use = *quotient->use_begin();
  auto choice = dyn_cast<WhereOp>(use.getOwner());
  if (!choice)
    return;
  auto skipBroadcasts = lookThrough<BroadcastOp, ReshapeOp, CastOp>;
  Operation *test = skipBroadcasts(choice->getOperand(0)).getDefiningOp();
  if (isa_and_present<NotOp>(test))
    test = skipBroadcasts(test->getOperand(0)).getDefiningOp();
  if (!isa_and_present<EqualOp, LessOp, LessOrEqualOp>(test) ||
      !llvm::is_contained(llvm::map_range(test->getOperands(), skipBroadcasts),
                          skipBroadcasts(quotient.getRhs())))
    return;
  quotient->moveBefore(choice);
  GraphBuilder b(quotient);
  Array condition = b(choice->getOperand(0)), divisor = b(quotient.getRhs());
  quotient.getRhsMutable().assign(use.getOperandNumber() == 1
                                      ? where(condition, divisor, 1)
                                      : where(condition, 1, divisor));
}

namespace {
struct BuildGradients
    : headwater::impl::BuildGradientsPassBase<BuildGradients> {
  using Base::Base;

  void runOnOperation() override {
    llvm::for_each(collect<DivOp>(getOperation()), guardDivisor);
    if (failed(differentiate(Model::get(getOperation()))))
      return signalPassFailure();
    getOperation().walk([](Operation *op) {
      if (!isDetach(op))
        return;
      op->replaceAllUsesWith(op->getOperands());
      op->erase();
    });
  }

  FailureOr<SmallVector<BlockArgument>> findSources(Model model);
  LogicalResult differentiate(Model model);
};
} // namespace

FailureOr<SmallVector<BlockArgument>> BuildGradients::findSources(Model model) {
  auto sources = findArguments(model, wrt);
  auto frozen = findArguments(model, freeze);
  if (failed(sources) || failed(frozen))
    return failure();
  if (wrt.empty())
    *sources = llvm::filter_to_vector(model.getArguments(), [](auto argument) {
      return getRole(argument) == Role::Parameter;
    });

  Location loc = model.getFunction().getLoc();
  for (BlockArgument source : *sources)
    if (!isFloatArray(source) &&
        llvm::is_contained(wrt, graph::getName(source)))
      return emitError(loc)
             << "cannot differentiate by '" << graph::getName(source)
             << "': it does not hold floats";
  DenseSet<Value> excluded(llvm::from_range, *frozen);
  llvm::erase_if(*sources, [&](BlockArgument source) {
    return excluded.contains(source) || !isFloatArray(source);
  });
  if (!sources->empty())
    return sources;
  InFlightDiagnostic error = emitError(loc)
                             << "there is no parameter to differentiate by; "
                                "name inputs or weights with --wrt";
  auto opaque =
      llvm::to_vector_of<Operation *>(model.getBody().getOps<OpaqueOp>());
  if (!opaque.empty())
    error.attachNote() << "no weight inside these is trained: "
                       << summarizeNodes(opaque);
  return error;
}

LogicalResult BuildGradients::differentiate(Model model) {
  FailureOr<Model::Result> output = findOutput(model, of);
  if (failed(output))
    return failure();
  auto sources = findSources(model);
  if (failed(sources))
    return failure();
  Location loc = model.getFunction().getLoc();

  DenseSet<Value> active = findActiveValues(llvm::to_vector_of<Value>(*sources),
                                            output->value, model.getBody());
  SmallVector<Operation *> ops = findActiveOps(model.getBody(), active);
  auto stuck = llvm::filter_to_vector(ops, std::not_fn(findGradientRule));
  if (!stuck.empty()) {
    InFlightDiagnostic error = emitError(loc)
                               << "cannot differentiate " << stuck.size()
                               << (stuck.size() == 1 ? " node: " : " nodes: ")
                               << summarizeNodes(stuck);
    error.attachNote() << "freeze the weights before them with --freeze, or "
                          "see docs/operators.md";
    return error;
  }
  if (!isFloatArray(output->value))
    return emitError(loc) << "cannot differentiate '" << output->name
                          << "': it does not hold floats";

  auto getGradientName = [](StringRef name) {
    return (name + kGradientSuffix).str();
  };
  auto names = llvm::map_to_vector(*sources, [&](BlockArgument source) {
    return getGradientName(graph::getName(source));
  });
  bool isScalar = typeOf(output->value).getNumElements() == 1;
  if (!isScalar)
    names.push_back(getGradientName(output->name));
  if (failed(checkNamesAreFree(model, names)))
    return failure();

  Operation *lastForward = model.getReturn()->getPrevNode();
  Backward b(model.getReturn(), active);
  Array seed =
      isScalar
          ? b.splatLike(1, output->value)
          : b(model.addArguments({{names.back(), output->value.getType()}})[0]);
  Array scale, unscale;
  if (scaleLoss) {
    scale = b(model.addArguments(
        {{std::string(kLossScale), ArrayType::get({}, b.getF32Type()),
          Role::Optimizer}})[0]);
    scale = where(equal(scale, 0), kFirstLossScale, scale);
    unscale = 1 / scale;
    seed = seed * b.cast(scale, elementTypeOf(seed));
  }
  b.add(output->value, seed);
  b.propagate(ops);

  SmallVector<Model::Result> results = model.getResults();
  for (auto [source, name] : llvm::zip(*sources, names)) {
    b.setLoc(source.getLoc());
    Array gradient = b.getGradient(source);
    if (scaleLoss && b.hasGradient(source))
      gradient = gradient * b.cast(unscale, elementTypeOf(source));
    results.push_back({name, gradient});
  }
  model.setResults(results);
  if (updateAll)
    model.getFunction()->setAttr(kUpdateAll, b.getUnitAttr());
  eraseUnused(lastForward, model.getReturn());
  return success();
}
