#include "Recognize/Matching.h"
#include "headwater/Dialect/Graph/Model.h"

#include "mlir/IR/Iterators.h"

#include <cmath>

using namespace mlir;
using namespace headwater::graph;

Axes headwater::graph::getLongAxes(ArrayRef<Extent> shape) {
  return llvm::filter_to_vector<4>(
      llvm::seq<int64_t>(std::ssize(shape)),
      [&](int64_t axis) { return shape[axis] != 1; });
}

Value headwater::graph::getConverted(Value value) {
  auto op = value.getDefiningOp<CastOp>();
  if (op && op.getType().isFloat() && op.getInput().getType().isFloat())
    return op.getInput();
  return {};
}

Value headwater::graph::getWidened(Value value) {
  Value input = getConverted(value);
  if (input && elementTypeOf(input).getIntOrFloatBitWidth() <
                   elementTypeOf(value).getIntOrFloatBitWidth())
    return input;
  return {};
}

Value headwater::graph::getReshaped(Value value) {
  if (auto reshape = value.getDefiningOp<ReshapeOp>())
    return reshape.getInput();
  auto broadcast = value.getDefiningOp<BroadcastOp>();
  if (broadcast && broadcast.getType().getNumElements() ==
                       broadcast.getInput().getType().getNumElements())
    return broadcast.getInput();
  return {};
}

Operation *headwater::graph::getOnlyUser(Value value) {
  return value.hasOneUse() ? *value.user_begin() : nullptr;
}

std::optional<Scaled> headwater::graph::matchScaled(Value value) {
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<MulOp, DivOp>(op))
    return std::nullopt;
  std::optional<double> constant = getSplat(op->getOperand(1));
  if (!constant || !std::isnormal(*constant))
    return std::nullopt;
  return Scaled{op->getOperand(0), isa<MulOp>(op) ? *constant : 1 / *constant};
}

Array headwater::graph::cloneWith(GraphBuilder &b, Operation *op,
                                  ValueRange operands, ArrayType type) {
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(type);
  return b(copy->getResult(0));
}

void headwater::graph::eraseDeadOps(Operation *root) {
  root->walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
    if (op != root && isOpTriviallyDead(op))
      op->erase();
  });
}

static Origins::Kind getOrigin(BlockArgument argument) {
  if (!isa<func::FuncOp>(argument.getOwner()->getParentOp()))
    return Origins::Input;
  Role role = getRole(argument);
  if (role == Role::Input)
    return Origins::Input;
  return role == Role::Buffer ? Origins::Buffer : Origins::Parameter;
}

SetVector<Value> headwater::graph::findSources(ArrayRef<Value> values) {
  SetVector<Value> sources(values.begin(), values.end());
  for (size_t next = 0; next < sources.size(); ++next)
    if (Operation *op = sources[next].getDefiningOp())
      sources.insert_range(op->getOperands());
  return sources;
}

bool Origins::has(Value value, Kind kinds) {
  SmallVector<Value> stack = {value};
  while (!stack.empty()) {
    Value top = stack.back();
    if (auto argument = dyn_cast<BlockArgument>(top))
      known.try_emplace(top, getOrigin(argument));
    if (known.contains(top)) {
      stack.pop_back();
      continue;
    }
    // A region may use any value around it.
    Operation *op = top.getDefiningOp();
    uint8_t found = isa<RandomMaskOp, RandomUniformOp>(op) ? Input : 0;
    if (op->getNumRegions())
      found = Input | Weight;
    for (Value operand : op->getOperands()) {
      if (auto entry = known.find(operand); entry != known.end())
        found |= entry->second;
      else
        stack.push_back(operand);
    }
    if (stack.back() == top)
      known[top] = found;
  }
  return known.lookup(value) & kinds;
}
