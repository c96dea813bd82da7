#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Names.h"

#include "mlir/Pass/Pass.h"
#include "llvm/Support/FormatVariadic.h"

namespace headwater {
#define GEN_PASS_DECL_SELECTLOSSPASS
#define GEN_PASS_DEF_SELECTLOSSPASS
#include "Loss/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

static constexpr int64_t kIgnoredLabel = -100;

static Array buildCrossEntropy(Array logits, Array labels) {
  GraphBuilder &b = logits.getBuilder();
  Array losses = b.crossEntropy(logits, labels, kIgnoredLabel);
  Array counts = b.cast(~equal(labels, kIgnoredLabel), elementTypeOf(logits));
  Array total = b.sumAll(losses);
  return total / b.sumAll(counts);
}

/// Each element's loss, or null if there is no such criterion.
static Array buildDistance(StringRef criterion, Array y, Array target) {
  if (criterion == "mse")
    return square(y - target);
  if (criterion == "l1")
    return abs(y - target);
  if (criterion != "bce")
    return {};
  Array tail = log(exp(-abs(y)) + 1);
  Array softplus = max(y, 0) + tail;
  return softplus - y * target;
}

/// Two classes may be spelled as `1 - p` beside `p`.
static bool holdsProbabilities(Value scores) {
  scores = lookThrough<TransposeOp, ReshapeOp, CastOp>(scores);
  if (auto softmax = scores.getDefiningOp<SoftmaxOp>())
    return !softmax.getLog();
  auto pair = scores.getDefiningOp<ConcatOp>();
  return pair && pair->getOperands().back().getDefiningOp<SigmoidOp>();
}

namespace {
struct SelectLoss : headwater::impl::SelectLossPassBase<SelectLoss> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(selectLoss(Model::get(getOperation()))))
      signalPassFailure();
  }

  LogicalResult selectLoss(Model model);
  FailureOr<Value> attach(Model model, const Model::Result &output);
};
} // namespace

/// The input `name`. A model that has a loss of its own may have it already.
static FailureOr<Value> findOrAddInput(GraphBuilder &b, Model model,
                                       const std::string &name,
                                       ArrayType type) {
  Value input = indexArguments(model).lookup(name);
  auto given = input && getRole(cast<BlockArgument>(input)) == Role::Input
                   ? dyn_cast<ArrayType>(input.getType())
                   : ArrayType();
  // An input comes before any count is read, so it has a symbol in its place.
  // One that the model has may have its own names for any axis.
  bool isAlike = given && given.getRank() == type.getRank();
  Shape shape(type.getShape());
  for (auto [axis, extent] : llvm::enumerate(shape)) {
    Extent own = isAlike ? given.getShape()[axis]
                         : Extent::symbol(name + "_" + std::to_string(axis));
    if (isAlike ? own == extent || isProvablyUnequal(own, extent)
                : !hasCount(extent))
      continue;
    b.create<RequireOp>(
        own, std::exchange(extent, own),
        llvm::formatv("axis {0} of '{1}' must be as long as the output's", axis,
                      name)
            .str());
  }
  if (given != type.withShape(shape)) {
    if (failed(checkNamesAreFree(model, name)))
      return failure();
    input = model.addArguments({{name, type.withShape(shape)}})[0];
  }
  return Value(b.reshape(input, type.getShape()));
}

FailureOr<Value> SelectLoss::attach(Model model, const Model::Result &output) {
  Location loc = model.getFunction().getLoc();
  bool classifies = loss == "cross-entropy";
  if (llvm::any_of(model.getResults(),
                   [](auto &result) { return result.name == "loss"; })) {
    InFlightDiagnostic error =
        emitError(loc)
        << "cannot add 'loss': the model already has an output of that name";
    error.attachNote() << "--loss-only drops it";
    return error;
  }
  if (failed(checkNamesAreFree(model, {"loss"})))
    return failure();
  if (classifies ? holdsProbabilities(output.value)
                 : loss == "bce" && output.value.getDefiningOp<SigmoidOp>())
    emitWarning(loc) << "'" << output.name << "' holds probabilities, but "
                     << loss << " takes logits; name those with --of";

  GraphBuilder b(model.getReturn());
  b.setLoc(NameLoc::get(b.getStringAttr(loss + " of " + output.name)));
  ArrayType type = typeOf(output.value);
  // A sum over a batch would overflow in half precision.
  Type sumType =
      type.getElementType().isF64() ? b.getF64Type() : b.getF32Type();
  Array y = b.cast(output.value, sumType);
  if (!classifies) {
    FailureOr<Value> target = findOrAddInput(b, model, "target", type);
    if (failed(target))
      return failure();
    if (Array distance = buildDistance(loss, y, b.cast(*target, sumType)))
      return b.mean(distance, getAxes(type.getRank()));
    return emitError(loc) << "there is no loss named '" << loss << "'";
  }

  int64_t axis = classAxis + (classAxis < 0 ? type.getRank() : 0);
  if (axis < 0 || axis >= type.getRank())
    return emitError(loc) << "'" << output.name << "' has the shape "
                          << toString(type.getShape()) << ", and so no axis "
                          << classAxis.getValue() << " of classes";
  Axes order = getAxes(type.getRank(), axis);
  auto labelsType =
      ArrayType::get(select(type.getShape(), order), b.getI64Type());
  order.push_back(axis);
  FailureOr<Value> labels = findOrAddInput(b, model, "labels", labelsType);
  if (failed(labels))
    return failure();
  return buildCrossEntropy(b.transpose(y, order), b(*labels));
}

LogicalResult SelectLoss::selectLoss(Model model) {
  FailureOr<Model::Result> output = findOutput(model, of);
  if (failed(output))
    return failure();
  Location loc = model.getFunction().getLoc();
  auto type = dyn_cast<ArrayType>(output->value.getType());
  // Without a known type, it comes from a node that later passes will name.
  if (type ? !type.isFloat() : !loss.empty())
    return emitError(loc) << "cannot differentiate '" << output->name
                          << "': it " << explainType(output->value);

  for (const std::string &name : keep)
    if (failed(findOutput(model, name)))
      return failure();
  SmallVector<Model::Result> results = model.getResults();
  llvm::erase_if(results, [&](const Model::Result &result) {
    return lossOnly && result.updates.empty() &&
           !llvm::is_contained(keep, result.name) &&
           !(loss.empty() && result.name == output->name);
  });
  model.setResults(results);

  if (!loss.empty()) {
    FailureOr<Value> value = attach(model, *output);
    if (failed(value))
      return failure();
    results.push_back({"loss", *value});
    model.setResults(results);
  } else if (scalar && type && type.getNumElements() != 1) {
    InFlightDiagnostic error = emitError(loc);
    error << "'" << output->name << "' is no loss: its shape is "
          << toString(type.getShape());
    error.attachNote() << "attach one with --loss cross-entropy, mse, bce or "
                          "l1, or choose another output with --of";
    return error;
  }
  return success();
}
