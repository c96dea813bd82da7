// Knows the means and deviations of norms that are spelled out: a frozen batch
// norm, or the standardization of a model's input.

#include "Finish.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// What `value` is a reshape, a broadcast or a cast of.
static Value getOrigin(Value value) {
  return lookThrough<ReshapeOp, BroadcastOp, CastOp>(value);
}

/// The weight with a value for each channel that `value` repeats, or null.
static Value getVector(Value value) {
  auto weight = dyn_cast<BlockArgument>(getOrigin(value));
  return weight && getRole(weight) != Role::Input &&
                 onnx_import::isVector(weight)
             ? weight
             : Value();
}

namespace {
class Finder {
public:
  explicit Finder(bool isFolded) : isFolded(isFolded) {}

  void visit(Operation *op);

  DenseSet<Value> statistics;

private:
  bool isScale(Value value) const { return scales.contains(getOrigin(value)); }
  Value getShiftOfInput(Value value) const;
  void visitProduct(Operation *op);

  /// Whether `(input - mean) / deviation` may have become a sum and a product.
  bool isFolded;
  /// Deviations, and their products and quotients with weights and numbers.
  DenseSet<Value> scales;
  /// For mean * scale, the mean.
  DenseMap<Value, Value> scaledVectors;
  /// What depends on a weight.
  DenseSet<Value> weighted;
};
} // namespace

/// The vector in `input - mean` or `input + negated`, or null.
Value Finder::getShiftOfInput(Value value) const {
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<AddOp, SubOp>(op) || (isa<AddOp>(op) && !isFolded))
    return {};
  Value input = op->getOperand(0), shift = op->getOperand(1);
  if (isa<AddOp>(op) && getVector(input))
    std::swap(input, shift);
  return weighted.contains(input) || getVector(input) ||
                 input.getDefiningOp<BroadcastOp>()
             ? Value()
             : getVector(shift);
}

void Finder::visitProduct(Operation *op) {
  for (unsigned side : {0, 1}) {
    Value other = op->getOperand(1 - side), factor = op->getOperand(side);
    auto centered = other.getDefiningOp<SubOp>();
    Value mean = centered ? getVector(centered.getRhs()) : Value();
    if (isScale(factor)) {
      if (mean)
        statistics.insert(mean);
      if (getVector(other) || getSplat(other))
        scales.insert(op->getResult(0));
      if (Value vector = getVector(other))
        scaledVectors[op->getResult(0)] = vector;
    } else if (getVector(factor) && (isa<MulOp>(op) ? isFolded : side == 1)) {
      if (Value shift = getShiftOfInput(other))
        statistics.insert_range(std::array{shift, getVector(factor)});
    }
  }
}

void Finder::visit(Operation *op) {
  if (llvm::any_of(op->getOperands(), [&](Value operand) {
        auto argument = dyn_cast<BlockArgument>(operand);
        return argument ? getRole(argument) != Role::Input
                        : weighted.contains(operand);
      }))
    weighted.insert_range(op->getResults());

  if (isa<MulOp, DivOp>(op)) {
    visitProduct(op);
  } else if (auto shift = dyn_cast<SubOp>(op)) {
    if (Value mean = scaledVectors.lookup(getOrigin(shift.getRhs())))
      statistics.insert(mean);
  } else if (auto root = dyn_cast<SqrtOp>(op)) {
    auto sum = getOrigin(root.getInput()).getDefiningOp<AddOp>();
    if (sum && getVector(sum.getLhs()) && getSplat(sum.getRhs())) {
      statistics.insert(getVector(sum.getLhs()));
      scales.insert(root);
    }
  }
}

DenseSet<Value> onnx_import::findStatistics(Model model, bool isFolded) {
  Finder finder(isFolded);
  for (Operation &op : model.getBody())
    finder.visit(&op);
  return std::move(finder.statistics);
}
