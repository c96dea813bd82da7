// Moves the transposes that follow convolutions down, until they meet those
// that precede the next. A value's channels are its middle section, which any
// reshape leaves as it is, as that of a group norm must.

#include "Layout/Channels.h"
#include "Layout/Transposes.h"
#include "Recognize/Matching.h"

#include "headwater/Dialect/Graph/AxisRule.h"

#include "mlir/Pass/Pass.h"
#include "llvm/ADT/TypeSwitch.h"

namespace headwater {
#define GEN_PASS_DECL_CHANNELSLASTPASS
#define GEN_PASS_DEF_CHANNELSLASTPASS
#include "Layout/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// The axes of a cut, in the order in which they are stored.
static Axes getOrder(const Cut &cut) {
  Axes order = cut.getOthers();
  llvm::append_range(order, llvm::seq(cut.begin, cut.end));
  return order;
}

static Shape getStoredShape(const Cut &cut) {
  return select(cut.shape, getOrder(cut));
}

/// Where an axis of the cut is stored.
static int64_t getPlace(const Cut &cut, int64_t axis) {
  Axes order = getOrder(cut);
  return llvm::find(order, axis) - order.begin();
}

/// Where all parts of some axes of the uncut shape are stored.
static Axes getPlaces(const Cut &cut, ArrayRef<int64_t> axes) {
  Axes places;
  for (auto [place, axis] : llvm::enumerate(getOrder(cut)))
    if (llvm::is_contained(axes, cut.owners[axis]))
      places.push_back(static_cast<int64_t>(place));
  return places;
}

/// Translates a list that has an axis of `to`, or -1, for each axis of `from`.
static Axes mapAxes(const Cut &from, ArrayRef<int64_t> axes, const Cut &to) {
  return llvm::map_to_vector<4>(getOrder(from), [&](int64_t axis) {
    return axes[axis] < 0 ? axes[axis] : getPlace(to, axes[axis]);
  });
}

/// Rewrites the attributes of an op whose first operand, last operand and first
/// result are now stored as these cuts say.
static void moveAxes(Operation *op, const Cut &input, const Cut &index,
                     const Cut &result) {
  llvm::TypeSwitch<Operation *>(op)
      .Case([&](ReduceOp sum) { sum.setAxes(getPlaces(input, sum.getAxes())); })
      .Case([&](NormalizeOp norm) {
        norm.setAxes(getPlaces(input, norm.getAxes()));
      })
      .Case<ConcatOp, SoftmaxOp, CumSumOp, ArgSortOp>(
          [&](auto line) { line.setAxis(getPlace(input, line.getAxis())); })
      .Case<SliceOp, PadOp>([&](auto window) {
        Axes order = getOrder(input);
        window.setStartsAttr(ExtentsAttr::get(
            op->getContext(), select(window.getStarts(), order)));
        window.setSteps(llvm::map_to_vector(
            order, [&](int64_t axis) { return window.getSteps()[axis]; }));
      })
      .Case([&](BroadcastOp view) {
        view.setAxes(mapAxes(input, view.getAxes(), result));
      })
      .Case([&](GatherOp gather) {
        gather.setInputAxes(mapAxes(input, gather.getInputAxes(), result));
        gather.setIndexAxes(mapAxes(index, gather.getIndexAxes(), result));
      });
}

/// The cuts of the operands and then the results of `op`, given that of one
/// operand. Fails if the op scatters the channels, or needs an axis whole.
static std::optional<SmallVector<Cut>> followChannels(OpOperand &lead,
                                                      const Cut &cut) {
  Operation *op = lead.getOwner();
  bool takesParts = op->hasTrait<Pointwise>() || isa<ReduceOp, NormalizeOp>(op);
  bool shifts = isa<SliceOp, PadOp, ConcatOp>(op);
  auto gather = dyn_cast<GatherOp>(op);
  if (gather &&
      (lead.getOperandNumber() != 0 || cut.splitsAxes() ||
       llvm::is_contained(
           gather.getInputAxes().slice(cut.begin, cut.end - cut.begin), -1)))
    return std::nullopt;
  if (!takesParts && (cut.splitsAxes() ||
                      !(shifts || gather ||
                        isa<BroadcastOp, SoftmaxOp, CumSumOp, ArgSortOp>(op))))
    return std::nullopt;

  // Each axis of these ops has one factor, and then one for each of its parts.
  AxisRule rule = getAxisRule(op);
  const ValueFactors &led = rule.operands[lead.getOperandNumber()];
  SmallVector<unsigned> channels;
  for (auto [axis, owner] : llvm::enumerate(cut.owners)) {
    unsigned factor = led[owner].back();
    if (llvm::is_contained(ArrayRef(cut.owners).drop_front(axis + 1), owner))
      rule.split(factor, cut.shape[axis],
                 *exactDiv(rule.factors[factor].extent, cut.shape[axis]));
    if (std::cmp_greater_equal(axis, cut.begin) && std::cmp_less(axis, cut.end))
      channels.push_back(factor);
  }

  SmallVector<Cut> cuts;
  for (ValueFactors &value :
       llvm::concat<ValueFactors>(rule.operands, rule.results)) {
    Cut &own = cuts.emplace_back();
    for (auto [owner, factors] : llvm::enumerate(value)) {
      for (unsigned factor : factors) {
        int64_t axis = std::ssize(own.shape);
        own.shape.push_back(rule.factors[factor].extent);
        own.owners.push_back(static_cast<int64_t>(owner));
        if (shifts ? axis < cut.begin || axis >= cut.end
                   : !llvm::is_contained(channels, factor))
          continue;
        if (own.begin == own.end)
          own.begin = axis;
        else if (own.end != axis)
          return std::nullopt;
        own.end = axis + 1;
      }
    }
  }
  return cuts;
}

/// Whether the op reduces all axes of an image or a sequence but its channels.
static bool isBatchStatistic(Operation *op) {
  ArrayRef<int64_t> axes = llvm::TypeSwitch<Operation *, ArrayRef<int64_t>>(op)
                               .Case<ReduceOp, NormalizeOp>(
                                   [](auto known) { return known.getAxes(); })
                               .Default(ArrayRef<int64_t>());
  return axes.size() > 1 && std::ssize(axes) + 1 == rankOf(op->getOperand(0)) &&
         !llvm::is_contained(axes, 1);
}

/// The ops whose result gets to a convolution or a batch norm with its axes in
/// order.
static DenseSet<Operation *> findFeeders(ArrayRef<Operation *> ops) {
  DenseSet<Operation *> feeders;
  for (Operation *op : llvm::reverse(ops)) {
    if (isa<ConvOp, ConvTransposeOp>(op) || isBatchStatistic(op))
      feeders.insert(op->getOperand(0).getDefiningOp());
    else if (feeders.contains(op) &&
             !isa<TransposeOp, MatMulOp, AttentionOp>(op))
      for (Value operand : op->getOperands())
        feeders.insert(operand.getDefiningOp());
  }
  return feeders;
}

/// Whether `op` is a feeder, or has a twin that is. The twin may read a rounded
/// copy, while a residual sum reads `op`.
static bool feedsElements(TransposeOp op,
                          const DenseSet<Operation *> &feeders) {
  auto isAlike = [&](Operation *other) {
    auto transpose = dyn_cast<TransposeOp>(other);
    return transpose && feeders.contains(other) &&
           transpose.getPermutation() == op.getPermutation();
  };
  return llvm::any_of(op.getInput().getUsers(), [&](Operation *user) {
    return isa<CastOp>(user) ? llvm::any_of(user->getUsers(), isAlike)
                             : isAlike(user);
  });
}

namespace {
class Mover {
public:
  explicit Mover(ArrayRef<Operation *> ops) : feeders(findFeeders(ops)) {}

  void visit(Operation *op);

private:
  /// The elements of a value, with its middle section last.
  struct Stored {
    Value value;
    Sections sections;
  };

  Value getStored(GraphBuilder &b, Value value, const Cut &cut);
  Value restore(GraphBuilder &b, Value elements, const Cut &cut,
                ArrayRef<Extent> shape);
  void visitConvolution(Operation *op);
  void visitTranspose(TransposeOp op);
  void visitProduct(MatMulOp op);
  bool moveAcrossShuffle(TransposeOp op);
  void moveAcross(OpOperand &lead, const Cut &cut);

  DenseSet<Operation *> feeders;
  DenseMap<Value, Stored> stored;
};
} // namespace

Value Mover::getStored(GraphBuilder &b, Value value, const Cut &cut) {
  Shape shape = getStoredShape(cut);
  Sections sections = cut.getSections();
  if (auto known = stored.find(value);
      known != stored.end() && known->second.sections == sections)
    return b.reshape(known->second.value, shape);
  // A mask that nothing else reads may as well be drawn in another order.
  if (Operation *mask = value.getDefiningOp<RandomMaskOp>();
      mask && value.hasOneUse())
    return cloneWith(b, mask, {}, typeOf(value).withShape(shape));

  // A product of broadcasts has no order of its own.
  if (Operation *op = value.getDefiningOp();
      op && op->hasTrait<Pointwise>() && value.hasOneUse() &&
      llvm::all_of(op->getOperands(), [](Value operand) {
        return operand.getDefiningOp<BroadcastOp>();
      })) {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return getStored(b, operand, cut);
    });
    return cloneWith(b, op, operands, typeOf(value).withShape(shape));
  }

  // Where the model has a transpose of its own, the two should meet.
  Value source = value;
  while (Value next = getReshaped(source))
    source = next;
  std::optional<Cut> there = source.getDefiningOp<TransposeOp>()
                                 ? Cut::get(shapeOf(source), sections)
                                 : std::nullopt;
  if (!there || there->splitsAxes())
    there = cut;
  return b.reshape(
      b.transpose(b.reshape(source, there->shape), getOrder(*there)), shape);
}

/// The value of `shape` whose stored form is `elements`.
Value Mover::restore(GraphBuilder &b, Value elements, const Cut &cut,
                     ArrayRef<Extent> shape) {
  Axes places =
      llvm::map_to_vector<4>(getAxes(std::ssize(cut.shape)),
                             [&](int64_t axis) { return getPlace(cut, axis); });
  Value value = b.reshape(
      b.transpose(b.reshape(elements, getStoredShape(cut)), places), shape);
  Sections sections = cut.getSections();
  if (sections.middle != 1 && sections.inner != 1)
    stored[value] = {elements, sections};
  return value;
}

static Cut cutChannels(Value image) {
  return {Shape(shapeOf(image)), 1, 2, getAxes(rankOf(image))};
}

void Mover::visitConvolution(Operation *op) {
  GraphBuilder b(op);
  Value input = op->getOperand(0), result = op->getResult(0);
  op->setOperand(0,
                 moveChannelsFirst(b, getStored(b, input, cutChannels(input))));
  b.setInsertionPointAfter(op);
  Value last = moveChannelsLast(b, result);
  result.replaceAllUsesExcept(
      restore(b, last, cutChannels(result), shapeOf(result)),
      last.getDefiningOp());
}

/// Before a convolution, the model may itself have had the channels last, as it
/// does for a layer norm over them. With three axes, only what follows tells
/// such a transpose from its opposite.
void Mover::visitTranspose(TransposeOp op) {
  ArrayRef<int64_t> order = op.getPermutation();
  if (!feedsElements(op, feeders) || order.size() < 3 ||
      order != ArrayRef(getChannelsFirstOrder(rankOf(op))))
    return;
  ArrayRef<Extent> shape = shapeOf(op);
  Sections sections = {shape[0], shape[1], product(shape.drop_front(2))};
  if (sections.middle != 1 && sections.inner != 1)
    stored[op] = {op.getInput(), sections};
}

/// A product may have absorbed such a transpose. It has then put a weight's
/// outputs between the axes of its other operand.
void Mover::visitProduct(MatMulOp op) {
  auto givesChannels = [&](ArrayRef<int64_t> labels) {
    return llvm::is_contained(labels, 1) &&
           llvm::all_of(labels, [&](int64_t label) {
             return label == 1 || label >= rankOf(op);
           });
  };
  if (!feeders.contains(op) || rankOf(op) < 3 ||
      !(givesChannels(op.getLhsAxes()) || givesChannels(op.getRhsAxes())))
    return;
  GraphBuilder b(op);
  Value elements = b.matmul(op.getLhs(), op.getLhsAxes(), op.getRhs(),
                            op.getRhsAxes(), getChannelsLastOrder(rankOf(op)));
  op.replaceAllUsesWith(restore(b, elements, cutChannels(op), shapeOf(op)));
}

/// On the way to a convolution, a transpose may reorder the channels, or make
/// positions of some. Those that it leaves in front are the new channels.
bool Mover::moveAcrossShuffle(TransposeOp op) {
  auto known = stored.find(op.getInput());
  if (known == stored.end() || !feeders.contains(op))
    return false;
  std::optional<Cut> from =
      Cut::get(shapeOf(op.getInput()), known->second.sections);
  if (!from || from->splitsAxes())
    return false;
  ArrayRef<int64_t> order = op.getPermutation();
  Cut to{Shape(shapeOf(op)), from->begin, from->begin, getAxes(rankOf(op))};
  while (to.end < rankOf(op) && order[to.end] >= from->begin &&
         order[to.end] < from->end)
    ++to.end;
  auto keeps = [&](int64_t axes) {
    return order.take_front(axes) == ArrayRef(getAxes(axes));
  };
  if (!keeps(from->begin) || keeps(from->end) || to.getSections().middle == 1)
    return false;

  GraphBuilder b(op);
  Value elements = b.transpose(getStored(b, op.getInput(), *from),
                               mapAxes(to, order, *from));
  op.replaceAllUsesWith(restore(b, elements, to, to.shape));
  return true;
}

void Mover::moveAcross(OpOperand &lead, const Cut &cut) {
  Operation *op = lead.getOwner();
  GraphBuilder b(op);
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return reshape.replaceAllUsesWith(
        restore(b, stored[lead.get()].value, cut, shapeOf(reshape)));
  std::optional<SmallVector<Cut>> cuts = followChannels(lead, cut);
  if (!cuts)
    return;

  SmallVector<Value> operands;
  for (auto [operand, own] : llvm::zip(op->getOperands(), *cuts))
    operands.push_back(getStored(b, operand, own));
  ArrayRef<Cut> results = ArrayRef(*cuts).drop_front(operands.size());
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  moveAxes(copy, cuts->front(), (*cuts)[operands.size() - 1], results.front());
  for (auto [old, result, own] :
       llvm::zip_equal(op->getResults(), copy->getResults(), results)) {
    result.setType(typeOf(old).withShape(getStoredShape(own)));
    old.replaceAllUsesWith(restore(b, result, own, shapeOf(old)));
  }
}

void Mover::visit(Operation *op) {
  if (isa<ConvOp, ConvTransposeOp>(op))
    return visitConvolution(op);
  if (auto product = dyn_cast<MatMulOp>(op))
    return visitProduct(product);
  if (auto transpose = dyn_cast<TransposeOp>(op)) {
    if (!moveAcrossShuffle(transpose))
      visitTranspose(transpose);
    return;
  }
  for (OpOperand &operand : op->getOpOperands()) {
    auto known = stored.find(operand.get());
    if (known == stored.end())
      continue;
    Value cutValue = isa<ReshapeOp>(op) ? op->getResult(0) : operand.get();
    if (auto cut = Cut::get(shapeOf(cutValue), known->second.sections))
      moveAcross(operand, *cut);
    return;
  }
}

namespace {
struct ChannelsLast : headwater::impl::ChannelsLastPassBase<ChannelsLast> {
  void runOnOperation() override {
    SmallVector<Operation *> ops = collect<Operation *>(getOperation());
    Mover mover(ops);
    for (Operation *op : ops)
      mover.visit(op);
    eraseDeadOps(getOperation());
    composeTransposes(getOperation());
  }
};
} // namespace
