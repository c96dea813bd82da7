// Gathers and scatters whose indices only describe a slice. Exporters have no
// other way to spell `x[..., :n] = y`.

#include "Patterns.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace headwater::graph;

namespace {

/// An index that is `start + step * i` at position i of its `axis`, if any.
struct Progression {
  Extent start;
  int64_t step = 1;
  std::optional<int64_t> axis = std::nullopt;
};

/// The elements of an array that a slice reads.
struct Window {
  Shape starts, sizes;
  Axes steps;
};

} // namespace

static std::optional<Progression> matchConstant(ConstantOp op) {
  constexpr int64_t longest = 1 << 16;
  DenseElementsAttr values = op.getValue();
  if (rankOf(op) > 1 || values.empty() || values.size() > longest)
    return std::nullopt;
  auto indices =
      llvm::map_to_vector(values.getValues<APInt>(),
                          [](const APInt &i) { return i.getSExtValue(); });
  // Sums of larger ones might overflow.
  if (llvm::any_of(indices, [](int64_t i) {
        return i < -Extent::kMaxSymbol || i > Extent::kMaxSymbol;
      }))
    return std::nullopt;
  if (indices.size() == 1)
    return Progression{indices[0]};
  int64_t step = indices[1] - indices[0];
  auto isUneven = [&](int64_t i, int64_t next) { return next - i != step; };
  if (step == 0 ||
      std::ranges::adjacent_find(indices, isUneven) != indices.end())
    return std::nullopt;
  return Progression{indices[0], step, 0};
}

static std::optional<Progression> matchProgression(Value index) {
  Operation *op = index.getDefiningOp();
  if (auto constant = dyn_cast_if_present<ConstantOp>(op))
    return matchConstant(constant);
  if (auto extent = dyn_cast_if_present<ExtentOp>(op))
    return extent.getValues().size() == 1
               ? std::optional(Progression{extent.getValues()[0]})
               : std::nullopt;
  if (isa_and_present<IotaOp>(op))
    return Progression{0, 1, 0};
  if (!isa_and_present<BroadcastOp, SliceOp, AddOp>(op))
    return std::nullopt;

  std::optional<Progression> inner = matchProgression(op->getOperand(0));
  if (inner && isa<AddOp>(op)) {
    std::optional<Progression> offset = matchProgression(op->getOperand(1));
    if (!offset || (inner->axis && offset->axis))
      return std::nullopt;
    if (offset->axis)
      std::swap(inner, offset);
    inner->start += offset->start;
  } else if (inner && inner->axis) {
    if (auto slice = dyn_cast<SliceOp>(op)) {
      inner->start += slice.getStarts()[*inner->axis] * inner->step;
      inner->step *= slice.getSteps()[*inner->axis];
    } else {
      inner->axis = cast<BroadcastOp>(op).getAxes()[*inner->axis];
    }
  }
  return inner;
}

/// The window that a gather or a scatter visits, if it does so in order and
/// stays within its input. `visited` is the result or the updates.
template <typename Op>
static std::optional<Window> matchWindow(Op op, Value visited) {
  Window window;
  Axes wideAxes;
  ValueRange indices = op.getIndices();
  for (auto [shared, extent] :
       llvm::zip_equal(op.getInputAxes(), shapeOf(op.getInput()))) {
    std::optional<Progression> index = Progression{0, 1, shared};
    if (shared == -1) {
      if (index = matchProgression(indices.front()); !index)
        return std::nullopt;
      indices = indices.drop_front();
      if (index->axis)
        index->axis = op.getIndexAxes()[*index->axis];
    }
    if (op.getBounds() == Bounds::Check && isProvablyLess(index->start, 0))
      index->start += extent;
    Extent size = index->axis ? shapeOf(visited)[*index->axis] : 1;
    Extent last = index->start + (size - 1) * index->step;
    auto [low, high] = index->step > 0 ? std::pair(index->start, last)
                                       : std::pair(last, index->start);
    if (!isProvablyAtMost(0, low) || !isProvablyLess(high, extent))
      return std::nullopt;
    if (size != 1)
      wideAxes.push_back(*index->axis);
    window.starts.push_back(index->start);
    window.sizes.push_back(size);
    window.steps.push_back(index->step);
  }
  if (wideAxes != getWideAxes(shapeOf(visited)))
    return std::nullopt;
  return window;
}

static Value gatherToSlice(GraphBuilder &b, GatherOp op) {
  std::optional<Window> window = matchWindow(op, op);
  if (!window)
    return {};
  return b.reshape(
      b.slice(op.getInput(), window->starts, window->sizes, window->steps),
      shapeOf(op));
}

/// `whole`, with `part` in its window. They may differ only from `axis` on.
static Value writeWindow(GraphBuilder &b, Value whole, Value part,
                         const Window &window, int64_t axis = 0) {
  ArrayRef<Extent> shape = shapeOf(whole);
  if (axis == rankOf(whole))
    return part;
  if (window.steps[axis] != 1) {
    Shape starts(window.starts);
    std::fill_n(starts.begin(), axis, 0);
    auto place = [&](Value value) {
      return b.pad(value, shape, starts, window.steps);
    };
    Array isWritten =
        place(b.splat(1, typeOf(part).withElementType(b.getI1Type())));
    return where(isWritten, place(part), b(whole));
  }
  Extent start = window.starts[axis], end = start + window.sizes[axis];
  auto cut = [&](Extent from, Extent to) {
    return b.sliceAxis(whole, axis, from, to - from);
  };
  SmallVector<Value> pieces;
  if (start != 0)
    pieces.push_back(cut(0, start));
  pieces.push_back(writeWindow(b, cut(start, end), part, window, axis + 1));
  if (end != shape[axis])
    pieces.push_back(cut(end, shape[axis]));
  return b.concat(pieces, axis);
}

/// A scatter works in place, so it stays the better way to write a small part,
/// as each step of a loop may.
static bool assignsMuch(ScatterOp op) {
  constexpr double leastShare = 1. / 16;
  Extent updates = typeOf(op.getUpdates()).getNumElements();
  return op.getCombiner() == Combiner::Assign && updates != 0 &&
         updates.estimate() >=
             leastShare * op.getType().getNumElements().estimate();
}

static Value scatterToConcat(GraphBuilder &b, ScatterOp op) {
  std::optional<Window> window =
      assignsMuch(op) ? matchWindow(op, op.getUpdates()) : std::nullopt;
  if (!window)
    return {};
  return writeWindow(b, op.getInput(),
                     b.reshape(op.getUpdates(), window->sizes), *window);
}

/// Whether `op` shows each element of its input at most once.
static bool isView(Operation *op) {
  return isa_and_present<ReshapeOp, TransposeOp, SliceOp>(op) ||
         (isa_and_present<BroadcastOp>(op) &&
          typeOf(op->getOperand(0)).getNumElements() ==
              typeOf(op->getResult(0)).getNumElements());
}

/// `whole`, with `part` where `views`, the last of which comes first, lead.
static Value writeViews(GraphBuilder &b, Value whole, Value part,
                        ArrayRef<Operation *> views) {
  if (views.empty())
    return part;
  auto write = [&](Value view) {
    return writeViews(b, view, part, views.drop_back());
  };
  ArrayRef<Extent> shape = shapeOf(views.back()->getResult(0));
  if (auto transpose = dyn_cast<TransposeOp>(views.back())) {
    ArrayRef<int64_t> order = transpose.getPermutation();
    return b.transpose(write(b.transpose(whole, order)),
                       invertPermutationVector(order));
  }
  if (auto slice = dyn_cast<SliceOp>(views.back())) {
    Window window = {Shape(slice.getStarts()), Shape(shape),
                     Axes(slice.getSteps())};
    return writeWindow(
        b, whole, write(b.slice(whole, window.starts, shape, window.steps)),
        window);
  }
  return b.reshape(write(b.reshape(whole, shape)), shapeOf(whole));
}

/// A scatter at a view of a vector's positions writes to that view of it.
static Value scatterToViews(GraphBuilder &b, ScatterOp op) {
  if (rankOf(op) != 1 || op.getIndices().size() != 1 || !assignsMuch(op))
    return {};
  SmallVector<Operation *> views;
  Value index = op.getIndices()[0];
  for (; isView(index.getDefiningOp()); index = views.back()->getOperand(0))
    views.push_back(index.getDefiningOp());
  if (!index.getDefiningOp<IotaOp>() || shapeOf(index) != shapeOf(op))
    return {};
  return writeViews(b, op.getInput(), op.getUpdates(), views);
}

void headwater::graph::addWindowRules(Rules &rules) {
  rules.add(gatherToSlice);
  rules.add(scatterToConcat);
  rules.add(scatterToViews);
}
