// The axis rule and the cost of each op.

#include "headwater/Dialect/Graph/AxisRule.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace headwater::graph;
using enum FactorKind;

unsigned AxisRule::addFactor(Extent extent, FactorKind kind) {
  factors.push_back({extent, kind});
  return factors.size() - 1;
}

void AxisRule::split(unsigned factor, Extent major, Extent minor) {
  factors[factor].extent = major;
  unsigned added = addFactor(minor, factors[factor].kind);
  for (ValueFactors &value : llvm::concat<ValueFactors>(operands, results))
    for (AxisFactors &axis : value)
      if (auto *found = llvm::find(axis, factor); found != axis.end())
        axis.insert(found + 1, added);
}

Extent AxisRule::getExtent(ArrayRef<unsigned> axis) const {
  Extent extent = 1;
  for (unsigned factor : axis)
    extent *= factors[factor].extent;
  return extent;
}

Shape AxisRule::getShape(const ValueFactors &value) const {
  return llvm::map_to_vector<4>(
      value, [&](const AxisFactors &axis) { return getExtent(axis); });
}

std::string AxisRule::str() const {
  auto name = [](size_t factor) {
    std::string letter(1, static_cast<char>('a' + (factor % 26)));
    return factor < 26 ? letter : letter + std::to_string(factor / 26);
  };
  std::string text;
  llvm::raw_string_ostream os(text);
  auto printValue = [&](const ValueFactors &value) {
    os << '[';
    llvm::interleaveComma(value, os, [&](const AxisFactors &axis) {
      os << (axis.empty() ? "1" : llvm::join(llvm::map_range(axis, name), ""));
    });
    os << ']';
  };
  llvm::interleaveComma(operands, os, printValue);
  os << (operands.empty() ? "-> " : " -> ");
  llvm::interleaveComma(results, os, printValue);
  for (auto [index, factor] : llvm::enumerate(factors)) {
    os << (index ? ", " : " with ") << name(index) << " = " << factor.extent;
    if (factor.kind != Parallel)
      os << (factor.kind == Reduced ? " reduced" : " opaque");
  }
  return text;
}

//===----------------------------------------------------------------------===//
// Primitives
//===----------------------------------------------------------------------===//

/// A new factor for each axis.
static ValueFactors addFactors(AxisRule &rule, ArrayRef<Extent> shape,
                               FactorKind kind) {
  return llvm::map_to_vector<4>(shape, [&](Extent extent) {
    return AxisFactors{rule.addFactor(extent, kind)};
  });
}

static ValueFactors addOpaqueFactors(AxisRule &rule, Value value) {
  auto type = dyn_cast<ArrayType>(value.getType());
  return type ? addFactors(rule, type.getShape(), Opaque) : ValueFactors();
}

static ValueFactors selectAxes(const ValueFactors &value,
                               ArrayRef<int64_t> axes) {
  return llvm::map_to_vector<4>(axes,
                                [&](int64_t axis) { return value[axis]; });
}

static AxisRule getOpaqueRule(Operation *op) {
  AxisRule rule;
  for (Value operand : op->getOperands())
    rule.operands.push_back(addOpaqueFactors(rule, operand));
  for (Value result : op->getResults())
    rule.results.push_back(addOpaqueFactors(rule, result));
  return rule;
}

/// Each operand and the first result have the axes of `like`, which are
/// parallel but for `axes`.
static AxisRule getUniformRule(Operation *op, Value like,
                               ArrayRef<int64_t> axes = {},
                               FactorKind kind = Opaque) {
  AxisRule rule;
  ValueFactors all = addFactors(rule, shapeOf(like), Parallel);
  for (int64_t axis : axes)
    rule.factors[axis].kind = kind;
  rule.operands.assign(op->getNumOperands(), all);
  rule.results = {all};
  return rule;
}

/// The first operand has the result's axes `axes`.
static AxisRule getRearrangingRule(Operation *op, ArrayRef<int64_t> axes) {
  AxisRule rule = getUniformRule(op, op->getResult(0));
  rule.operands[0] = selectAxes(rule.results[0], axes);
  return rule;
}

/// The op moves elements along `axes`, where each operand has its own extent.
static AxisRule getShiftingRule(Operation *op, ArrayRef<int64_t> axes) {
  AxisRule rule = getUniformRule(op, op->getResult(0), axes);
  for (auto [operand, value] : llvm::zip(op->getOperands(), rule.operands)) {
    value.truncate(rankOf(operand));
    for (int64_t axis : value.empty() ? ArrayRef<int64_t>() : axes)
      value[axis] = {rule.addFactor(shapeOf(operand)[axis], Opaque)};
  }
  return rule;
}

template <typename Op>
static AxisRule getWindowRule(Op op) {
  Axes axes = getAxes(op.getType().getRank());
  llvm::erase_if(axes, [&](int64_t axis) { return op.keepsAxis(axis); });
  return getShiftingRule(op, axes);
}

namespace {
/// One side of a reshape, whose factors are matched from one end.
struct ReshapeSide {
  explicit ReshapeSide(Value value)
      : rest(shapeOf(value)), major(rest.size()), minor(rest.size()) {}

  /// The first or last axis that is not yet all matched.
  std::optional<size_t> getOpenAxis(bool fromEnd) const {
    for (size_t i : llvm::seq(rest.size()))
      if (size_t axis = fromEnd ? rest.size() - 1 - i : i; rest[axis] != 1)
        return axis;
    return std::nullopt;
  }

  ValueFactors finish(AxisRule &rule) {
    for (auto [extent, first, last] : llvm::zip(rest, major, minor)) {
      if (extent != 1)
        first.push_back(rule.addFactor(extent, Opaque));
      first.append(last.rbegin(), last.rend());
    }
    return major;
  }

  Shape rest;
  ValueFactors major, minor;
};
} // namespace

/// Peels common factors off both ends. What lies between them is opaque.
static AxisRule getReshapeRule(ReshapeOp op) {
  AxisRule rule;
  ReshapeSide input(op.getInput()), result(op.getResult());
  auto peel = [&](bool fromEnd) {
    std::optional<size_t> from = input.getOpenAxis(fromEnd);
    std::optional<size_t> to = result.getOpenAxis(fromEnd);
    if (!from || !to || input.rest[*from] == 0 || result.rest[*to] == 0)
      return false;
    Extent &left = input.rest[*from], &right = result.rest[*to];
    Extent common = exactDiv(left, right) ? right : left;
    std::optional<Extent> leftRest = exactDiv(left, common);
    std::optional<Extent> rightRest = exactDiv(right, common);
    if (!leftRest || !rightRest)
      return false;
    left = *leftRest;
    right = *rightRest;
    unsigned factor = rule.addFactor(common, Parallel);
    (fromEnd ? input.minor : input.major)[*from].push_back(factor);
    (fromEnd ? result.minor : result.major)[*to].push_back(factor);
    return true;
  };
  for (bool fromEnd : {false, true})
    while (peel(fromEnd))
      ;
  rule.operands = {input.finish(rule)};
  rule.results = {result.finish(rule)};
  return rule;
}

/// The factors of the input of a gather or scatter.
template <typename Op>
static ValueFactors getIndexedFactors(AxisRule &rule, Op op,
                                      const ValueFactors &gathered) {
  ValueFactors input;
  for (auto [extent, axis] :
       llvm::zip(shapeOf(op.getInput()), op.getInputAxes()))
    input.push_back(axis < 0 ? AxisFactors{rule.addFactor(extent, Opaque)}
                             : gathered[axis]);
  return input;
}

static AxisRule getGatherRule(GatherOp op) {
  AxisRule rule = getUniformRule(op, op.getResult());
  llvm::fill(rule.operands, selectAxes(rule.results[0], op.getIndexAxes()));
  rule.operands[0] = getIndexedFactors(rule, op, rule.results[0]);
  return rule;
}

static AxisRule getScatterRule(ScatterOp op) {
  Value updates = op.getUpdates();
  AxisRule rule = getUniformRule(
      op, updates, getAxes(rankOf(updates), op.getInputAxes()), Reduced);
  std::fill(rule.operands.begin() + 2, rule.operands.end(),
            selectAxes(rule.operands[1], op.getIndexAxes()));
  rule.results[0] = getIndexedFactors(rule, op, rule.operands[1]);
  rule.operands[0] = rule.results[0];
  return rule;
}

static AxisRule getReduceRule(ReduceOp op) {
  AxisRule rule = getUniformRule(op, op.getInput(), op.getAxes(), Reduced);
  rule.results[0] = selectAxes(rule.operands[0],
                               getAxes(rankOf(op.getInput()), op.getAxes()));
  return rule;
}

static AxisRule getMatMulRule(MatMulOp op) {
  AxisRule rule;
  ValueFactors labels = addFactors(rule, op.getLabelExtents(), Parallel);
  int64_t rank = op.getType().getRank();
  for (Factor &factor : llvm::drop_begin(rule.factors, rank))
    factor.kind = Reduced;
  rule.operands = {selectAxes(labels, op.getLhsAxes()),
                   selectAxes(labels, op.getRhsAxes())};
  rule.results = {selectAxes(labels, getAxes(rank))};
  return rule;
}

//===----------------------------------------------------------------------===//
// Composites
//===----------------------------------------------------------------------===//

static AxisRule getNormalizeRule(NormalizeOp op) {
  AxisRule rule = getUniformRule(op, op.getInput(), op.getAxes());
  rule.results.push_back(selectAxes(
      rule.operands[0], getAxes(rankOf(op.getInput()), op.getAxes())));
  return rule;
}

static AxisRule getCrossEntropyRule(CrossEntropyOp op) {
  AxisRule rule = getUniformRule(op, op.getLogits(), rankOf(op.getLabels()));
  rule.operands[1].pop_back();
  rule.results[0].pop_back();
  return rule;
}

template <typename Op>
static AxisRule getAttentionRule(Op op) {
  constexpr bool isGrad = std::is_same_v<Op, AttentionGradOp>;
  ArrayRef<Extent> q = shapeOf(op.getQuery()), v = shapeOf(op.getValue());
  std::optional<Extent> groupSize = exactDiv(q[2], v[2]);
  if (op.getQueryStarts() || !groupSize || (isGrad && op.getBias()))
    return getOpaqueRule(op);

  AxisRule rule;
  auto add = [&](Extent extent, bool isParallel) {
    return AxisFactors{rule.addFactor(extent, isParallel ? Parallel : Opaque)};
  };
  bool hasSlopes = op.getAlibiSlopes().has_value();
  AxisFactors batch = add(q[0], true);
  AxisFactors queries =
      add(q[1], !isGrad && !hasSlopes && !op.getCausal() && !op.getWindow());
  AxisFactors keys = add(v[1], false);
  AxisFactors keyHeads = add(v[2], !hasSlopes), heads = keyHeads;
  if (*groupSize != 1)
    heads.append(add(*groupSize, !isGrad && !hasSlopes));
  AxisFactors depth = add(q[3], false), width = add(v[3], !isGrad);

  ValueFactors query = {batch, queries, heads, depth};
  ValueFactors key = {batch, keys, keyHeads, depth};
  ValueFactors value = {batch, keys, keyHeads, width};
  ValueFactors output = {batch, queries, heads, width};
  ValueFactors logSumExp = {batch, heads, queries};
  ValueFactors scores = {batch, heads, queries, keys};
  rule.operands = {query, key, value};
  if (Value bias = op.getBias()) {
    rule.operands.push_back(scores);
    for (int64_t axis : {0, 1})
      if (shapeOf(bias)[axis] == 1)
        rule.operands.back()[axis].clear();
  }
  for (Value mask : {op.getMask(), op.getKeep()})
    if (mask)
      rule.operands.push_back(scores);
  for (Value bounds : {op.getKeyLengths(), op.getFirstKeys()})
    if (bounds)
      rule.operands.push_back({batch});
  if (op.getSinks())
    rule.operands.push_back({heads});
  if (isGrad) {
    rule.operands.append({output, logSumExp, output});
    rule.results = {query, key, value};
  } else {
    rule.results = {output, logSumExp};
  }
  return rule;
}

/// The three convolutions differ in which of these values is the result.
template <typename Op>
static AxisRule getConvolutionRule(Op op, Value input, Value kernel,
                                   Value output) {
  AxisRule rule;
  auto share = [&](Extent extent, Value without) {
    FactorKind kind = without == op.getResult() ? Reduced : Parallel;
    return AxisFactors{rule.addFactor(extent, kind)};
  };
  AxisFactors batch = share(shapeOf(input)[0], kernel), inputs, outputs;
  if (op.getGroups() == 1) {
    inputs = share(shapeOf(input)[1], output);
    outputs = share(shapeOf(output)[1], input);
  }
  auto describe = [&](Value value, ValueFactors axes) {
    axes.resize(rankOf(value));
    for (auto [axis, extent] : llvm::zip(axes, shapeOf(value)))
      if (axis.empty())
        axis = {rule.addFactor(extent, Opaque)};
    return axes;
  };
  SmallVector<ValueFactors, 2> all = {describe(input, {batch, inputs}),
                                      describe(output, {batch, outputs}),
                                      describe(kernel, {outputs, inputs})};
  Value values[] = {input, output, kernel};
  for (auto [value, factors] : llvm::zip(values, all)) {
    if (value == op.getResult())
      rule.results.push_back(factors);
    else
      rule.operands.push_back(factors);
  }
  return rule;
}

AxisRule headwater::graph::getAxisRule(Operation *op) {
  if (op->hasTrait<Pointwise>())
    return getUniformRule(op, op->getResult(0));
  return TypeSwitch<Operation *, AxisRule>(op)
      // Any part of a draw is a draw, though not of the same numbers.
      .Case<RandomMaskOp, RandomUniformOp>(
          [](auto op) { return getUniformRule(op, op.getResult()); })
      .Case([](BroadcastOp op) { return getRearrangingRule(op, op.getAxes()); })
      .Case([](TransposeOp op) {
        AxisRule rule = getUniformRule(op, op.getInput());
        rule.results[0] = selectAxes(rule.operands[0], op.getPermutation());
        return rule;
      })
      .Case(getReshapeRule)
      .Case<SliceOp, PadOp>([](auto op) { return getWindowRule(op); })
      .Case([](ConcatOp op) { return getShiftingRule(op, op.getAxis()); })
      .Case(getGatherRule)
      .Case(getScatterRule)
      .Case(getReduceRule)
      .Case<CumSumOp, ArgSortOp, SoftmaxOp>([](auto op) {
        return getUniformRule(op, op.getInput(), op.getAxis());
      })
      .Case(getMatMulRule)
      .Case(getNormalizeRule)
      .Case(getCrossEntropyRule)
      .Case<AttentionOp, AttentionGradOp>(
          [](auto op) { return getAttentionRule(op); })
      .Case([](ConvOp op) {
        return getConvolutionRule(op, op.getInput(), op.getKernel(), op);
      })
      .Case([](ConvTransposeOp op) {
        return getConvolutionRule(op, op, op.getKernel(), op.getOutput());
      })
      .Case([](ConvKernelOp op) {
        return getConvolutionRule(op, op.getInput(), op, op.getOutput());
      })
      .Default(getOpaqueRule);
}

Operation *headwater::graph::rebuild(OpBuilder &builder, Operation *op,
                                     const AxisRule &rule,
                                     ValueRange operands) {
  Operation *copy = builder.clone(*op);
  copy->setOperands(operands);
  for (auto [result, factors] : llvm::zip(copy->getResults(), rule.results))
    result.setType(typeOf(result).withShape(rule.getShape(factors)));
  return copy;
}

//===----------------------------------------------------------------------===//
// Costs
//===----------------------------------------------------------------------===//

static Extent getConvolutionFlops(Value kernel, Value output) {
  return 2 * product(shapeOf(output)) * product(shapeOf(kernel).drop_front());
}

Extent headwater::graph::getFlops(Operation *op) {
  return TypeSwitch<Operation *, Extent>(op)
      .Case([](MatMulOp op) { return 2 * product(op.getLabelExtents()); })
      .Case([](ConvOp op) { return getConvolutionFlops(op.getKernel(), op); })
      .Case([](ConvTransposeOp op) {
        return getConvolutionFlops(op.getKernel(), op.getOutput());
      })
      .Case([](ConvKernelOp op) {
        return getConvolutionFlops(op, op.getOutput());
      })
      .Case([](AttentionOp op) {
        ArrayRef<Extent> q = shapeOf(op.getQuery()), v = shapeOf(op.getValue());
        Extent keys = op.getMaxLengths() ? op.getMaxLengths()->back() : v[1];
        return 2 * product(q.drop_back()) * keys * (q[3] + v[3]);
      })
      .Default([](Operation *) { return 0; });
}

Extent headwater::graph::getBytesMoved(Operation *op) {
  if (isa<ReshapeOp, BroadcastOp>(op))
    return 0;
  Extent bytes;
  auto count = [&](Value value) {
    if (auto broadcast = value.getDefiningOp<BroadcastOp>())
      value = broadcast.getInput();
    if (auto type = dyn_cast<ArrayType>(value.getType()))
      bytes += type.getNumBytes();
  };
  llvm::for_each(op->getResults(), count);
  // A selection reads no more of its input than it writes.
  bool selects = isa<SliceOp, GatherOp>(op);
  if (selects)
    bytes *= 2;
  llvm::for_each(op->getOperands().drop_front(selects ? 1 : 0), count);
  return bytes;
}
