// Rewrites of broadcast, reshape, transpose, slice, pad and concat.

#include "Patterns.h"

using namespace mlir;
using namespace headwater::graph;

std::optional<SmallVector<ReshapeGroup>>
headwater::graph::matchFlatten(Value value) {
  auto op = value.getDefiningOp<ReshapeOp>();
  if (!op || llvm::is_contained(shapeOf(value), 1) ||
      typeOf(value).getNumElements() != typeOf(op.getInput()).getNumElements())
    return std::nullopt;
  auto groups = getReshapeGroups(shapeOf(op.getInput()), shapeOf(value));
  bool merges = false;
  for (const ReshapeGroup &group : groups) {
    if (group.to.size() != 1)
      return std::nullopt;
    merges |= group.from.size() > 1;
  }
  return merges ? std::optional(groups) : std::nullopt;
}

//===----------------------------------------------------------------------===//
// Broadcast and reshape
//===----------------------------------------------------------------------===//

static Value simplifyBroadcast(GraphBuilder &b, BroadcastOp op) {
  if (op.getInput().getType() == op.getType())
    return op.getInput();
  auto inner = op.getInput().getDefiningOp<BroadcastOp>();
  if (!inner)
    return {};
  Axes axes = llvm::map_to_vector<4>(
      inner.getAxes(), [&](int64_t axis) { return op.getAxes()[axis]; });
  return b.broadcast(inner.getInput(), op.getType().getShape(), axes);
}

static Value mergeReshapes(GraphBuilder &b, ReshapeOp op) {
  if (op.getInput().getType() == op.getType())
    return op.getInput();
  if (auto inner = op.getInput().getDefiningOp<ReshapeOp>())
    return b.reshape(inner.getInput(), op.getType().getShape());
  if (auto extents = op.getInput().getDefiningOp<ExtentOp>();
      extents && op.getType().isStatic())
    return b.make<ExtentOp>(op.getType(), extents.getValues());
  return {};
}

/// A reshape that only adds axes of extent 1 is a broadcast.
static Value unsqueezeToBroadcast(GraphBuilder &b, ReshapeOp op) {
  ArrayRef<Extent> rest = shapeOf(op.getInput());
  Axes axes;
  for (auto [axis, extent] : llvm::enumerate(op.getType().getShape())) {
    if (!rest.empty() && rest.front() == extent) {
      axes.push_back(static_cast<int64_t>(axis));
      rest = rest.drop_front();
    } else if (extent != 1) {
      return {};
    }
  }
  return rest.empty()
             ? b.broadcast(op.getInput(), op.getType().getShape(), axes)
             : Value();
}

/// reshape(broadcast(x)) -> broadcast(reshape(x)), unless the reshape mixes new
/// axes with those of x.
static Value hoistReshape(GraphBuilder &b, ReshapeOp op) {
  auto broadcast = op.getInput().getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return {};
  ArrayRef<Extent> shape = op.getType().getShape();
  Axes axes;
  for (auto &[from, to] : getReshapeGroups(shapeOf(broadcast), shape)) {
    size_t old = llvm::count_if(from, [&](int64_t axis) {
      return llvm::is_contained(broadcast.getAxes(), axis);
    });
    if (old == from.size())
      axes.append(to);
    else if (old != 0)
      return {};
  }
  return b.broadcast(b.reshape(broadcast.getInput(), select(shape, axes)),
                     shape, axes);
}

//===----------------------------------------------------------------------===//
// Transpose
//===----------------------------------------------------------------------===//

static Value simplifyTranspose(GraphBuilder &b, TransposeOp op) {
  ArrayRef<int64_t> permutation = op.getPermutation();
  ArrayRef<Extent> shape = op.getType().getShape();
  auto compose = [](ArrayRef<int64_t> outer, ArrayRef<int64_t> inner) {
    return llvm::map_to_vector<4>(outer,
                                  [&](int64_t axis) { return inner[axis]; });
  };
  if (auto inner = op.getInput().getDefiningOp<TransposeOp>())
    return b.transpose(inner.getInput(),
                       compose(permutation, inner.getPermutation()));

  if (auto broadcast = op.getInput().getDefiningOp<BroadcastOp>()) {
    Axes order, axes;
    for (auto [axis, source] : llvm::enumerate(permutation)) {
      if (!llvm::is_contained(broadcast.getAxes(), source))
        continue;
      order.push_back(indexOf(broadcast.getAxes(), source));
      axes.push_back(static_cast<int64_t>(axis));
    }
    return b.broadcast(b.transpose(broadcast.getInput(), order), shape, axes);
  }

  if (llvm::is_sorted(compose(getWideAxes(shape), permutation)))
    return b.reshape(op.getInput(), shape);
  return {};
}

//===----------------------------------------------------------------------===//
// Slice, pad and concat
//===----------------------------------------------------------------------===//

template <typename Op>
static Value dropWholeWindow(GraphBuilder &, Op op) {
  bool isWhole = llvm::all_of(getAxes(op.getType().getRank()),
                              [&](int64_t axis) { return op.keepsAxis(axis); });
  return isWhole ? op.getInput() : Value();
}

/// The window `inner`, which lies in the window `outer`, as seen from outside.
template <typename Op>
static std::pair<Shape, Axes> composeWindows(Op outer, Op inner) {
  Shape starts(outer.getStarts());
  Axes steps(outer.getSteps());
  for (size_t axis : llvm::seq(starts.size())) {
    starts[axis] += inner.getStarts()[axis] * steps[axis];
    steps[axis] *= inner.getSteps()[axis];
  }
  return {starts, steps};
}

static Value mergeSlices(GraphBuilder &b, SliceOp op) {
  auto first = op.getInput().getDefiningOp<SliceOp>();
  if (!first)
    return {};
  auto [starts, steps] = composeWindows(first, op);
  return b.slice(first.getInput(), starts, op.getType().getShape(), steps);
}

static Value mergePads(GraphBuilder &b, PadOp op) {
  auto first = op.getInput().getDefiningOp<PadOp>();
  if (!first || first.getFill() != op.getFill())
    return {};
  auto [starts, steps] = composeWindows(op, first);
  return b.pad(first.getInput(), op.getType().getShape(), starts, steps,
               op.getFill());
}

static Value sliceBroadcast(GraphBuilder &b, SliceOp op) {
  auto broadcast = op.getInput().getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return {};
  ArrayRef<int64_t> axes = broadcast.getAxes();
  ArrayRef<Extent> shape = op.getType().getShape();
  Axes steps = llvm::map_to_vector<4>(
      axes, [&](int64_t axis) { return op.getSteps()[axis]; });
  return b.broadcast(b.slice(broadcast.getInput(), select(op.getStarts(), axes),
                             select(shape, axes), steps),
                     shape, axes);
}

static Value sliceIota(GraphBuilder &b, SliceOp op) {
  if (!op.getInput().getDefiningOp<IotaOp>() || op.getStarts()[0] != 0 ||
      op.getSteps()[0] != 1)
    return {};
  return b.iota(op.getType().getExtent(0));
}

/// The slice of `part` alone, if `op` reads nothing else of an array in which
/// `part` lies at `origin`.
static Value sliceWithin(GraphBuilder &b, SliceOp op, Value part,
                         ArrayRef<Extent> origin) {
  Shape starts(op.getStarts());
  ArrayRef<Extent> sizes = op.getType().getShape();
  for (size_t axis : llvm::seq(starts.size())) {
    Extent extent = shapeOf(part)[axis];
    if (origin[axis] == 0 && extent == shapeOf(op.getInput())[axis])
      continue;
    starts[axis] -= origin[axis];
    Extent last = starts[axis] + (sizes[axis] - 1) * op.getSteps()[axis];
    auto [low, high] = op.getSteps()[axis] > 0 ? std::pair(starts[axis], last)
                                               : std::pair(last, starts[axis]);
    if (!isProvablyAtMost(0, low) || !isProvablyLess(high, extent))
      return {};
  }
  return b.slice(part, starts, sizes, op.getSteps());
}

static Value slicePad(GraphBuilder &b, SliceOp op) {
  auto pad = op.getInput().getDefiningOp<PadOp>();
  if (!pad ||
      llvm::any_of(pad.getSteps(), [](int64_t step) { return step != 1; }))
    return {};
  return sliceWithin(b, op, pad.getInput(), pad.getStarts());
}

static Value sliceConcat(GraphBuilder &b, SliceOp op) {
  auto concat = op.getInput().getDefiningOp<ConcatOp>();
  if (!concat)
    return {};
  Shape origin(op.getType().getRank(), 0);
  for (Value part : concat.getInputs()) {
    if (Value result = sliceWithin(b, op, part, origin))
      return result;
    origin[concat.getAxis()] += shapeOf(part)[concat.getAxis()];
  }
  return {};
}

/// A concat that only `op` reads needs none of the parts beyond its ends.
static Value dropUnreadParts(GraphBuilder &b, SliceOp op) {
  auto concat = op.getInput().getDefiningOp<ConcatOp>();
  if (!concat || !concat->hasOneUse() || op.getSteps()[concat.getAxis()] != 1)
    return {};
  int64_t axis = concat.getAxis();
  Shape starts(op.getStarts());
  Extent rest = shapeOf(concat)[axis] - starts[axis] - shapeOf(op)[axis];
  ValueRange parts = concat.getInputs();
  auto sizeOf = [&](Value part) { return shapeOf(part)[axis]; };
  for (; parts.size() > 1 &&
         isProvablyAtMost(sizeOf(parts.front()), starts[axis]);
       parts = parts.drop_front())
    starts[axis] -= sizeOf(parts.front());
  for (; parts.size() > 1 && isProvablyAtMost(sizeOf(parts.back()), rest);
       parts = parts.drop_back())
    rest -= sizeOf(parts.back());
  if (parts.size() == concat.getInputs().size())
    return {};
  return b.slice(b.concat(parts, axis), starts, shapeOf(op), op.getSteps());
}

static Value dropEmptyParts(GraphBuilder &b, ConcatOp op) {
  auto parts =
      llvm::filter_to_vector(ValueRange(op.getInputs()), [&](Value part) {
        return shapeOf(part)[op.getAxis()] != 0;
      });
  if (parts.empty())
    return op.getInputs()[0];
  if (parts.size() > 1 && parts.size() == op.getInputs().size())
    return {};
  return b.concat(parts, op.getAxis());
}

/// Neighbouring slices of one array, joined in order, are one slice.
static Value joinSlices(GraphBuilder &b, ConcatOp op) {
  auto first = op.getInputs()[0].getDefiningOp<SliceOp>();
  if (!first)
    return {};
  int64_t axis = op.getAxis();
  Shape next(first.getStarts());
  for (Value part : op.getInputs()) {
    auto slice = part.getDefiningOp<SliceOp>();
    if (!slice || slice.getInput() != first.getInput() ||
        slice.getSteps() != first.getSteps() ||
        slice.getStarts() != ArrayRef(next))
      return {};
    next[axis] += shapeOf(part)[axis] * first.getSteps()[axis];
  }
  return b.slice(first.getInput(), first.getStarts(), op.getType().getShape(),
                 first.getSteps());
}

void headwater::graph::addMovementRules(Rules &rules) {
  rules.add(simplifyBroadcast);
  rules.add(mergeReshapes);
  rules.add(unsqueezeToBroadcast);
  rules.add(hoistReshape);
  rules.add(simplifyTranspose);
  rules.add(dropWholeWindow<SliceOp>);
  rules.add(dropWholeWindow<PadOp>);
  rules.add(mergeSlices);
  rules.add(mergePads);
  rules.add(sliceBroadcast);
  rules.add(sliceIota);
  rules.add(slicePad);
  rules.add(sliceConcat);
  rules.add(dropUnreadParts);
  rules.add(dropEmptyParts);
  rules.add(joinSlices);
}
