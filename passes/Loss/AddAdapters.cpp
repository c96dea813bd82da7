#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Driver/Adapters.h"

#include "mlir/Pass/Pass.h"

#include <random>

namespace headwater {
#define GEN_PASS_DECL_ADDADAPTERSPASS
#define GEN_PASS_DEF_ADDADAPTERSPASS
#include "Loss/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// The axis of a matrix that `use` sums over, if it is a linear layer.
static std::optional<int64_t> getInputAxis(OpOperand &use) {
  auto matmul = dyn_cast<MatMulOp>(use.getOwner());
  if (!matmul || rankOf(use.get()) != 2 || matmul.getLhs() == matmul.getRhs())
    return std::nullopt;
  ArrayRef<int64_t> own = matmul.getLhsAxes(), other = matmul.getRhsAxes();
  if (use.getOperandNumber() == 1)
    std::swap(own, other);
  for (int64_t axis : {0, 1})
    if (own[axis] >= rankOf(matmul) &&
        !llvm::is_contained(other, own[1 - axis]))
      return axis;
  return std::nullopt;
}

/// Adds x . left . right * scale to the product that `use` is part of.
static void adaptProduct(OpOperand &use, int64_t inputAxis,
                         ArrayRef<Value> factors, Value scale) {
  auto op = cast<MatMulOp>(use.getOwner());
  bool isLeft = use.getOperandNumber() == 0;
  ArrayRef<int64_t> own = isLeft ? op.getLhsAxes() : op.getRhsAxes();
  ArrayRef<int64_t> other = isLeft ? op.getRhsAxes() : op.getLhsAxes();
  auto rankLabel = static_cast<int64_t>(op.getLabelExtents().size());
  Axes labels[] = {{own[0], rankLabel}, {rankLabel, own[1]}};
  Axes result = getAxes(rankOf(op)), narrow = result;
  narrow[own[1 - inputAxis]] = rankLabel;

  GraphBuilder b(op);
  b.setInsertionPointAfter(op);
  Array reduced = b.matmul(isLeft ? op.getRhs() : op.getLhs(), other,
                           factors[inputAxis], labels[inputAxis], narrow);
  Array change = b.matmul(reduced * b(scale), narrow, factors[1 - inputAxis],
                          labels[1 - inputAxis], result);
  Array sum = b(op) + change;
  op.getResult().replaceAllUsesExcept(sum, sum.getDefiningOp());
}

/// Makes every use of `weight` see the adapter: left, right and scale.
static void adapt(BlockArgument weight, ArrayRef<Value> adapter) {
  for (OpOperand *use :
       llvm::to_vector(llvm::make_pointer_range(weight.getUses()))) {
    GraphBuilder b(use->getOwner());
    auto parts = llvm::map_to_vector(adapter, [&](Value part) -> Value {
      return b.cast(part, elementTypeOf(weight));
    });
    if (std::optional<int64_t> axis = getInputAxis(*use)) {
      adaptProduct(*use, *axis, parts, parts[2]);
      continue;
    }
    Array change = b.matmul(parts[0], {0, 2}, parts[1], {2, 1}, {0, 1});
    use->set(b(weight) + change * b(parts[2]));
  }
}

namespace {
struct AddAdapters : headwater::impl::AddAdaptersPassBase<AddAdapters> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(addAdapters(Model::get(getOperation()))))
      signalPassFailure();
  }

  FailureOr<SmallVector<BlockArgument>> findTargets(Model model);
  LogicalResult addAdapters(Model model);
};
} // namespace

FailureOr<SmallVector<BlockArgument>> AddAdapters::findTargets(Model model) {
  auto named = findArguments(model, targets);
  if (failed(named))
    return failure();
  if (targets.empty())
    llvm::append_range(*named, model.getArguments());
  auto isLayer = [](OpOperand &use) { return getInputAxis(use).has_value(); };
  llvm::erase_if(*named, [&](BlockArgument weight) {
    return getRole(weight) != Role::Parameter || rankOf(weight) != 2 ||
           weight.use_empty() ||
           (targets.empty() && !llvm::all_of(weight.getUses(), isLayer));
  });
  if (!named->empty())
    return named;
  InFlightDiagnostic error =
      emitError(model.getFunction().getLoc())
      << "there is no matrix to adapt"
      << (targets.empty() ? "" : " among --lora-targets");
  error.attachNote()
      << "only a float parameter takes an adapter; a quantized weight does not";
  return error;
}

LogicalResult AddAdapters::addAdapters(Model model) {
  auto weights = findTargets(model);
  if (failed(weights))
    return failure();

  std::mt19937_64 random(seed);
  Type f32 = Float32Type::get(&getContext());
  SmallVector<Model::Argument> added;
  auto add = [&](const Twine &name, ArrayRef<int64_t> shape, Role role,
                 function_ref<float()> draw) {
    auto type = RankedTensorType::get(shape, f32);
    std::vector<float> values(type.getNumElements());
    std::ranges::generate(values, draw);
    added.push_back({name.str(), ArrayType::get(Shape(shape), f32), role,
                     DenseElementsAttr::get(type, ArrayRef(values))});
  };
  for (BlockArgument weight : *weights) {
    SmallVector<int64_t> shape = *getConstants(shapeOf(weight));
    int64_t inputAxis = getInputAxis(*weight.use_begin()).value_or(1);
    auto draw = [&](int64_t axis) {
      double uniform = std::ldexp(double(random() >> 11), -52) - 1;
      return axis == inputAxis ? uniform / std::sqrt(shape[axis]) : 0;
    };
    std::string name = graph::getName(weight);
    add(Twine(name) + kLeftSuffix, {shape[0], rank}, Role::Parameter,
        [&] { return draw(0); });
    add(Twine(name) + kRightSuffix, {rank, shape[1]}, Role::Parameter,
        [&] { return draw(1); });
    add(Twine(name) + kScaleSuffix, {}, Role::Buffer,
        [&] { return alpha > 0 ? alpha / double(rank) : 1; });
  }
  if (failed(checkNamesAreFree(
          model, llvm::map_to_vector(added, [](auto &a) { return a.name; }))))
    return failure();

  for (BlockArgument argument : model.getArguments())
    if (getRole(argument) == Role::Parameter)
      setRole(argument, Role::Buffer);
  SmallVector<Value> adapters = model.addArguments(added);
  for (auto [index, weight] : llvm::enumerate(*weights))
    adapt(weight, ArrayRef(adapters).slice(3 * index, 3));
  return success();
}
