#include "BatchFlow.h"

#include "headwater/Dialect/Graph/AxisRule.h"

using namespace mlir;
using namespace headwater::graph;

BatchFlow::BatchFlow(Model model) {
  SmallVector<Value> inputs;
  for (BlockArgument argument : llvm::reverse(model.getArguments())) {
    if (getRole(argument) == Role::Parameter)
      trained.insert(argument);
    if (getRole(argument) != Role::Input ||
        !isa<ArrayType>(argument.getType()) || rankOf(argument) == 0)
      continue;
    inputs.push_back(argument);
    if (Extent length = shapeOf(argument)[0];
        rows.isConstant() || !length.isConstant())
      rows = length;
  }
  // Exporters may give each input a symbol of its own for its rows.
  for (Value input : inputs)
    if (!shapeOf(input)[0].isConstant())
      rowCounts.insert(shapeOf(input)[0]);
  for (Value input : inputs)
    for (Extent length : shapeOf(input).drop_front())
      rowCounts.erase(length);
  rowCounts.insert(rows);

  for (Value input : inputs) {
    // Beside a batch of any size, an input of fixed size is a table.
    if (!rows.isConstant() && typeOf(input).getNumElements().isConstant())
      continue;
    batched.insert(input);
    if (!shapeOf(input)[0].isConstant())
      rowAxes[input] = 0;
    locateRows(input, /*isCombined=*/false);
  }
  for (Operation &op : model.getBody())
    visit(&op);
}

bool BatchFlow::dependsOnBatch(Extent extent) const {
  bool depends = hasCount(extent);
  extent.walkSymbols([&](Extent symbol) { depends |= countsRows(symbol); });
  return depends;
}

/// Passes the operands' axes of rows on to the results. Returns whether `op`
/// reduces one.
bool BatchFlow::followRows(Operation *op) {
  AxisRule rule = getAxisRule(op);
  bool reduces = false;
  for (auto [operand, axes] : llvm::zip(op->getOperands(), rule.operands)) {
    auto place = rowAxes.find(operand);
    if (place == rowAxes.end() || axes[place->second].empty())
      continue;
    ArrayRef<unsigned> factors = axes[place->second];
    const auto *exact = llvm::find_if(factors, [&](unsigned factor) {
      return countsRows(rule.factors[factor].extent);
    });
    unsigned factor = exact == factors.end() ? factors.front() : *exact;
    reduces |= rule.factors[factor].kind == FactorKind::Reduced;
    for (auto [result, ownAxes] : llvm::zip(op->getResults(), rule.results))
      for (auto [axis, own] : llvm::enumerate(ownAxes))
        if (llvm::is_contained(own, factor))
          rowAxes.try_emplace(result, axis);
  }
  return reduces;
}

/// Settles whether a batched value has rows. `isCombined` says that its op
/// passes none on.
void BatchFlow::locateRows(Value value, bool isCombined) {
  auto type = dyn_cast<ArrayType>(value.getType());
  if (!type)
    return;
  ArrayRef<Extent> shape = shapeOf(value);
  const Extent *open = llvm::find_if(
      shape, [&](Extent length) { return dependsOnBatch(length); });
  if (open != shape.end())
    rowAxes[value] = open - shape.begin();
  else if (type.getNumElements() == 1 ||
           (!rows.isConstant() && !isa<BlockArgument>(value)) ||
           (isCombined && !rowAxes.contains(value)))
    pooled.insert(value);
  else if (rows.isConstant() && exactDiv(shape[0], rows))
    rowAxes.try_emplace(value, 0);
}

/// Whether `op` adds along the axes that it reduces.
static bool isSum(Operation *op) {
  if (auto reduction = dyn_cast<ReduceOp>(op))
    return reduction.getKind() == Reduction::Sum;
  if (auto scatter = dyn_cast<ScatterOp>(op))
    return scatter.getCombiner() == Combiner::Add;
  return isa<MatMulOp>(op);
}

void BatchFlow::visit(Operation *op) {
  bool readsBatch = false, readsRows = false;
  walkExtents(op, [&](Extent extent) { readsBatch |= dependsOnBatch(extent); });
  for (Value operand : op->getOperands()) {
    if (isTrained(operand))
      trained.insert_range(op->getResults());
    readsBatch |= isBatched(operand);
    readsRows |= isBatched(operand) && !isPooled(operand);
  }
  if (!readsBatch)
    return;
  batched.insert_range(op->getResults());
  bool reduces = readsRows && followRows(op);
  if (reduces && isSum(op))
    sums.insert(op->getResult(0));
  // With one row, any first axis may have been that of the rows.
  for (Value result : op->getResults())
    locateRows(result, !readsRows || (reduces && rows != 1));
}

void BatchFlow::visitBetween(Operation *previous, Operation *next) {
  for (Operation *op = previous->getNextNode(); op != next;
       op = op->getNextNode())
    visit(op);
}
