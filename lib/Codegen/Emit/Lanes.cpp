// Chooses the width of a kernel's vectors. A poor choice costs time, but the
// kernel is right with any.

#include "Schedules.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

/// On a GPU, the widest large array is accessed 16 bytes at a time. With more,
/// each instruction would use only a part of the sectors that it touches.
static unsigned getWidestOnGpu(ArrayRef<Value> reached, Extent visited) {
  unsigned bits = 16;
  for (Value value : reached) {
    // LLVM 21 drops the signs of the bytes that it takes out of a vector.
    if (elementTypeOf(value).isSignlessInteger(8))
      return 1;
    bool isStored =
        isa<BlockArgument>(value) ||
        llvm::any_of(value.getUsers(), llvm::IsaPred<graph::YieldOp>);
    if (isStored && 4 * countOf(value).estimate() > visited.estimate())
      bits = std::max(bits, elementTypeOf(value).getIntOrFloatBitWidth());
  }
  return 128 / bits;
}

/// Whether even and odd elements have different sources, as those of a rotary
/// embedding may.
static bool makesPairs(Operation *op) {
  if (auto concat = dyn_cast<ConcatOp>(op))
    return product(shapeOf(concat).drop_front(concat.getAxis())) == 2;
  auto pad = dyn_cast<PadOp>(op);
  return pad && rankOf(pad) > 0 && pad.getSteps().back() == 2 &&
         plan::divides(8, shapeOf(pad).back());
}

LaneLimits::LaneLimits(const Elements &elements, ArrayRef<Value> roots,
                       bool takesPairsApart) {
  SetVector<Value> reached(roots.begin(), roots.end());
  for (size_t next = 0; next < reached.size(); ++next)
    if (Operation *op = reached[next].getDefiningOp();
        op && !(takesPairsApart && makesPairs(op)))
      visit(op, reached);
  findPeriod(reached.getArrayRef(), roots.empty() ? 1 : countOf(roots.front()));
  widest =
      elements.machine.isGpu
          ? getWidestOnGpu(reached.getArrayRef(),
                           roots.empty() ? 1 : countOf(roots.front()))
          : std::max<unsigned>(elements.machine.vectorBytes / sizeof(float), 1);
}

void LaneLimits::findPeriod(ArrayRef<Value> reached, Extent visited) {
  constexpr int64_t mostSteps = 3;
  for (Value value : reached) {
    auto pad = value.getDefiningOp<PadOp>();
    if (!pad || countOf(pad) != visited)
      continue;
    for (int64_t axis : llvm::reverse(llvm::seq(rankOf(pad)))) {
      int64_t step = pad.getSteps()[axis];
      if (step < 2 || step > mostSteps ||
          !plan::divides(step, shapeOf(pad)[axis]))
        continue;
      period = {product(shapeOf(pad).drop_front(axis + 1)), unsigned(step)};
      return;
    }
  }
}

/// The elements of the trailing axes that are all like the last one.
static Extent getTrailing(ArrayRef<Extent> shape,
                          function_ref<bool(int64_t)> property) {
  int64_t last = shape.size() - 1, axis = last;
  while (axis > 0 && property(axis - 1) == property(last))
    --axis;
  return product(shape.drop_front(axis));
}

/// Notes the runs of `op`, and the operands whose elements differ by lane.
void LaneLimits::visit(Operation *op, SetVector<Value> &reached) {
  ArrayRef<Extent> shape = shapeOf(op->getResult(0));
  if (shape.empty())
    return;
  int64_t last = shape.size() - 1;
  // Where two pieces meet within a vector, its lanes are done one by one.
  auto addPiece = [&](Value piece, int64_t axis) {
    constexpr double shortPiece = 64;
    Extent size = product(shapeOf(piece).drop_front(axis));
    if (size.isConstant() && size.estimate() < shortPiece && size != 0)
      addRun(size);
  };
  auto addCut = [&](int64_t axis) {
    Extent inner = product(shape.drop_front(axis + 1));
    addRun(inner == 1 ? shape[axis] : inner);
  };

  bool readsByLane = true;
  llvm::TypeSwitch<Operation *>(op)
      .Case([&](BroadcastOp view) {
        auto isKept = [&](int64_t axis) {
          return llvm::is_contained(view.getAxes(), axis);
        };
        if (countOf(view.getInput()) != 1)
          addRun(getTrailing(shape, isKept));
        readsByLane = isKept(last) || shape[last] == 1;
      })
      .Case([&](TransposeOp view) {
        auto stays = [&](int64_t axis) {
          return view.getPermutation()[axis] == axis;
        };
        addRun(stays(last) ? getTrailing(shape, stays) : shape[last]);
      })
      .Case<SliceOp, PadOp>([&](auto view) {
        int64_t axis = last;
        while (axis > 0 && view.keepsAxis(axis))
          --axis;
        if (isa<SliceOp>(op) && view.getSteps()[axis] == 1)
          return addRun(product(shape.drop_front(axis)));
        addCut(axis);
        if (isa<PadOp>(op))
          addPiece(view.getInput(), axis);
        int64_t step = view.getSteps()[last];
        if (step < 0 || (step != 1 && isa<PadOp>(op)))
          addRun(1);
      })
      .Case([&](ConcatOp concat) {
        addCut(concat.getAxis());
        for (Value piece : concat.getInputs())
          addPiece(piece, concat.getAxis());
      })
      .Case([&](plan::PlaceOp place) {
        Extent run = 1;
        for (int64_t axis = last; axis >= 0; --axis)
          if (place.getStrides()[axis] == run)
            run *= shape[axis];
        if (run != countOf(place))
          addRun(run);
      })
      .Case([&](GatherOp gather) {
        ArrayRef<int64_t> axes = gather.getIndexAxes();
        addRun(product(shape.drop_front(axes.empty() ? 0 : axes.back() + 1)));
        reached.insert(gather.getInput());
        readsByLane = false;
      })
      .Case([&](ReduceOp reduce) {
        ArrayRef<Extent> input = shapeOf(reduce.getInput());
        ArrayRef<int64_t> axes = reduce.getAxes();
        addRun(product(input.drop_front(axes.empty() ? 0 : axes.back() + 1)));
        work += product(select(input, axes)).estimate();
      })
      .Case([&](MatMulOp matmul) {
        addRun(shape[last]);
        work += product(ArrayRef(matmul.getLabelExtents()).drop_front(last + 1))
                    .estimate();
        readsByLane = false;
      });
  if (readsByLane)
    reached.insert_range(op->getOperands());
}

unsigned LaneLimits::getLanes(Extent length) const {
  unsigned lanes = widest;
  auto isTooWide = [&] {
    return isProvablyLess(length, lanes) || llvm::any_of(runs, [&](Extent run) {
             return !plan::divides(lanes, run) &&
                    !isProvablyAtMost(length, run);
           });
  };
  while (lanes > 1 && isTooWide())
    lanes /= 2;
  return lanes;
}
