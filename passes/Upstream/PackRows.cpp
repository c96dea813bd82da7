// Runs ops on their live rows alone, packed side by side.
//
//   f(x)  ->  unpack(f(pack(x)))
//
// An unpacked value is exact in its live rows, and holds copies of them in the
// others. So whatever reads the dead rows, to no effect, stays finite, but for
// roots, quotients and the like. Those are kept from them.

#include "Liveness.h"

#include "Recognize/MaskGuards.h"

#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_PACKTOKENSPASS
#define GEN_PASS_DECL_SKIPIGNOREDLABELSPASS
#define GEN_PASS_DEF_PACKTOKENSPASS
#define GEN_PASS_DEF_SKIPIGNOREDLABELSPASS
#include "Upstream/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater::graph;
using namespace headwater::upstream;

namespace {

class Packer {
public:
  Packer(Block &body, bool crossesAttention, bool bucket)
      : liveness(body, crossesAttention, bucket), sets(liveness.getSets()),
        crossesAttention(crossesAttention), bucket(bucket) {}

  void visit(Operation *op);
  void report(Verbosity verbosity) const;

private:
  /// The rows `live` of a value, packed.
  struct Form {
    LiveRows live;
    Value value;
  };

  const Form *getPacked(Value value) const;
  Value get(GraphBuilder &b, Value value, const LiveRows &wanted);
  bool shrinksSoon(Operation *op) const;
  bool readsAltered(Operation *op, RowSet *rows) const;
  RowSet *chooseRows(Operation *op, RowSet *live, ArrayRef<Selection> needs);
  bool packByRule(GraphBuilder &b, Operation *op);
  bool packAttention(GraphBuilder &b, AttentionOp op);
  void redirectGather(GraphBuilder &b, GatherOp op);
  void record(Operation *op, const LiveRows &live, Value packed);

  Liveness liveness;
  RowSets &sets;
  bool crossesAttention, bucket;
  /// The form in which a value is now computed, and those copied from it.
  DenseMap<Value, Form> packed;
  DenseMap<Value, SmallVector<Form, 1>> copies;
  /// Values with rows that the original graph does not have.
  DenseSet<Value> altered;
  /// The sets that a guard keeps out of the padding on the left.
  DenseSet<RowSet *> guarded;
};

} // namespace

const Packer::Form *Packer::getPacked(Value value) const {
  auto found = packed.find(value);
  return found == packed.end() ? nullptr : &found->second;
}

/// The rows `wanted` of `value`, or all of it.
Value Packer::get(GraphBuilder &b, Value value, const LiveRows &wanted) {
  const Form *source = getPacked(value);
  auto matches = [&](const Form &form) {
    return form.live.rows == wanted.rows && form.live.axes == wanted.axes;
  };
  if (source ? matches(*source) : !wanted)
    return source ? source->value : value;
  if (auto *copy = llvm::find_if(copies[value], matches);
      copy != copies[value].end())
    return copy->value;

  // Only a gradient gains by the promise.
  auto markLive = [&](Value index, Value live) -> Value {
    if (!typeOf(value).isFloat())
      return index;
    return LiveIndexOp::create(b, index.getLoc(), index, live);
  };
  Value copy;
  if (source && (!wanted || wanted.axes == source->live.axes)) {
    Value index = source->live.rows->position, live = source->live.rows->mask;
    if (wanted) {
      Value list = sets.pack(wanted.rows, {}).runs[0].index;
      index = b.take(index, list, 0);
      live = b.take(live, list, 0) & b(wanted.rows->isLive);
    }
    copy = reread(b, source->value, shapeOf(value),
                  sets.pack(source->live.rows, source->live.axes),
                  markLive(index, live), /*asWhole=*/!wanted);
  } else {
    Cut cut = sets.pack(wanted.rows, wanted.axes);
    cut.runs[0].index = markLive(cut.runs[0].index, wanted.rows->isLive);
    copy = extract(b, get(b, value, {}), shapeOf(value), {}, cut);
  }
  copies[value].push_back({wanted, copy});
  return copy;
}

void Packer::record(Operation *op, const LiveRows &live, Value value) {
  packed[op->getResult(0)] = {live, value};
  live.rows->cause->report.addOp(op, value);
}

/// Whether the result of `op` soon shrinks, as in a pool, with no product
/// first.
bool Packer::shrinksSoon(Operation *op) const {
  constexpr int soon = 8;
  double elements = typeOf(op->getResult(0)).getNumElements().estimate();
  for (int step = 0; step < soon && op->hasOneUse(); ++step) {
    op = *op->user_begin();
    if (!liveness.getRows(op) || getFlops(op) != 0)
      return false;
    if (isa<ReduceOp>(op))
      return typeOf(op->getResult(0)).getNumElements().estimate() < elements;
  }
  return false;
}

/// Whether `op`, if it runs on `rows` or on all, reads rows that are made up.
bool Packer::readsAltered(Operation *op, RowSet *rows) const {
  return llvm::any_of(op->getOperands(), [&](Value operand) {
    const Form *form = getPacked(operand);
    return altered.contains(operand) || (form && form->live.rows != rows);
  });
}

/// Whether the value or the slope of `op` can be infinite for finite operands,
/// as that of the distance between a row and its copy is.
static bool hasPole(Operation *op) {
  if (isa<DivOp, RemOp>(op))
    return typeOf(op->getResult(0)).isFloat() && !getSplat(op->getOperand(1));
  if (auto norm = dyn_cast<NormalizeOp>(op))
    return norm.getEpsilon() == 0;
  return isa<SqrtOp, LogOp, PowOp>(op);
}

/// The rows to run `op` on, which include `live`, or null for all.
RowSet *Packer::chooseRows(Operation *op, RowSet *live,
                           ArrayRef<Selection> needs) {
  RowSet *given = nullptr;
  double elementsToPack = 0;
  for (auto [operand, need] : llvm::zip(op->getOperands(), needs)) {
    if (need.empty())
      continue;
    if (const Form *form = getPacked(operand);
        form && form->live.axes == need[0].axes)
      given = form->live.rows;
    else if (!operand.getDefiningOp<BroadcastOp>())
      elementsToPack += typeOf(operand).getNumElements().estimate();
  }
  if (live->cause && hasPole(op) && readsAltered(op, given))
    return live;
  // An op that has no set of its own to pay for takes its rows as they come.
  if (!live->cause || !live->savesFlops || isa<BroadcastOp>(op))
    return given;
  // Packing starts where it copies least.
  double elements = typeOf(op->getResult(0)).getNumElements().estimate();
  bool startsWell = elementsToPack <= elements && !shrinksSoon(op);
  return given || getFlops(op) != 0 || startsWell ? live : nullptr;
}

bool Packer::packByRule(GraphBuilder &b, Operation *op) {
  LiveRows live = liveness.getRows(op);
  if (!live)
    return false;
  Crossing probe(op);
  probe.add({live.axes});
  RowSet *needed = live.rows;
  live.rows = chooseRows(op, needed, probe.getNeeds());
  if (!live)
    return false;

  if (live.rows != needed && readsAltered(op, live.rows))
    altered.insert(op->getResult(0));
  Crossing crossing(op);
  crossing.add(sets.pack(live.rows, live.axes));
  SmallVector<Value> operands;
  for (auto [operand, need] : llvm::zip(op->getOperands(), crossing.getNeeds()))
    operands.push_back(
        get(b, operand,
            need.empty() ? LiveRows() : LiveRows{need[0].axes, live.rows}));
  record(op, live,
         rebuild(b, op, crossing.getCutRule(), operands)->getResult(0));

  // The rows of a loss that have no label are read, and must be zero.
  auto loss = dyn_cast<CrossEntropyOp>(op);
  if (!loss || !loss.getIgnoreIndex())
    return true;
  Array labels = b(get(b, loss.getLabels(), {}));
  Array isIgnored =
      equal(labels,
            b.splatExtent(loss.getIgnoreIndexAttr().getInt(), typeOf(labels)));
  loss.replaceAllUsesWith(Value(where(isIgnored, 0, b(get(b, loss, {})))));
  return true;
}

/// A library takes a tenth of a second to plan for each new bound, so those
/// that change with the batch are rounded up.
static void boundLengths(GraphBuilder &b, AttentionOp op, Shape bounds,
                         bool bucket) {
  constexpr int64_t multiple = 64;
  for (Extent &bound : bounds)
    if (bucket && !bound.isConstant())
      bound = ceilDiv(bound, multiple) * multiple;
  op.setMaxLengthsAttr(ExtentsAttr::get(b.getContext(), bounds));

  Shape rows(shapeOf(op.getLogSumExp()));
  rows.back() = bounds.front();
  op.getLogSumExp().setType(typeOf(op.getLogSumExp()).withShape(rows));
  if (Value bias = op.getBias()) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPoint(op);
    Shape shape(shapeOf(bias).take_front(2));
    shape.append(bounds);
    op.getBiasMutable().assign(b.pad(bias, shape, Shape(shape.size(), 0)));
  }
}

static void dropFirstKeys(AttentionOp op) {
  if (!op.getFirstKeys())
    return;
  op.getFirstKeysMutable().clear();
  op.setZeroEmptyRows(false);
}

bool Packer::packAttention(GraphBuilder &b, AttentionOp op) {
  auto [queries, keys] = liveness.getSequences(op);
  if (!queries)
    return false;
  auto getTokens = [&](Value value, RowSet *rows) {
    Value tokens = get(b, value, {getWholeAxes(shapeOf(value), {0, 1}), rows});
    Shape shape(shapeOf(value));
    shape[0] = 1;
    shape[1] = shapeOf(rows->index)[0];
    return b.reshape(tokens, shape);
  };
  Value query = getTokens(op.getQuery(), queries);
  Value key = getTokens(op.getKey(), keys);
  Value value = getTokens(op.getValue(), keys);

  GraphBuilder &early = sets.getBuilder();
  Type i32 = b.getI32Type();
  auto getStarts = [&](RowSet *rows) {
    Value ends = early.make<CumSumOp>(rows->lengths, 0, /*reverse=*/false);
    return early.pad(early.cast(ends, i32), shapeOf(ends)[0] + 1, Extent(1));
  };
  Value queryStarts = getStarts(queries), keyStarts = getStarts(keys);
  Value lengths = op.getKeyLengths();
  if (Value first = op.getFirstKeys()) {
    lengths = early(lengths) - early(first);
    if (!op.getZeroEmptyRows() && guarded.insert(queries).second)
      assumeAll(equal(early(queries->mask), early(queries->inside)),
                kNoQueryInPadding);
  }
  if (lengths)
    lengths = min(early(lengths), early.cast(keys->lengths, i32));

  auto ragged = cast<AttentionOp>(b.clone(*op));
  dropFirstKeys(ragged);
  ragged.getQueryMutable().assign(query);
  ragged.getKeyMutable().assign(key);
  ragged.getValueMutable().assign(value);
  ragged.getQueryStartsMutable().assign(queryStarts);
  ragged.getKeyStartsMutable().assign(keyStarts);
  if (lengths)
    ragged.getKeyLengthsMutable().assign(lengths);
  boundLengths(b, ragged, {shapeOf(op.getQuery())[1], shapeOf(op.getKey())[1]},
               bucket);
  if (bucket)
    ragged.setUnpadded(sets.getUnpadded(queries, keys, op.getKeyLengths(),
                                        *ragged.getMaxLengths()));
  Shape shape(shapeOf(query));
  shape.back() = shapeOf(value).back();
  ragged.getResult().setType(op.getResult().getType().withShape(shape));

  // With one query to a sequence, the rows lie along the batch.
  SubAxes axes = getWholeAxes(shapeOf(op.getQuery()), {0, 1});
  if (axes.back().axis == 0)
    std::swap(shape[0], shape[1]);
  record(op, {axes, queries}, b.reshape(ragged.getResult(), shape));
  return true;
}

/// Makes a gather of packed rows read them where they are.
void Packer::redirectGather(GraphBuilder &b, GatherOp op) {
  const Form *form = getPacked(op.getInput());
  if (!form || op.getIndices().size() > 1 || op.getBounds() != Bounds::Check)
    return;
  int64_t axis = llvm::find(op.getInputAxes(), -1) - op.getInputAxes().begin();
  if (form->live.axes != getWholeAxes(shapeOf(op.getInput()), axis))
    return;
  Value index = get(b, op.getIndices()[0], {});
  Value position = b.take(form->live.rows->position, index, 0);
  if (auto promise = index.getDefiningOp<LiveIndexOp>())
    position = b.make<LiveIndexOp>(position, promise.getLive());
  op->setOperands({form->value, position});
}

void Packer::visit(Operation *op) {
  GraphBuilder b(op);
  auto attention = dyn_cast<AttentionOp>(op);
  if (attention ? packAttention(b, attention) : packByRule(b, op))
    return;
  // No library could take it, so such a batch is left to another variant.
  if (attention && attention.getFirstKeys() && crossesAttention) {
    assumeAll(equal(b(attention.getFirstKeys()), 0), kNoQueryInPadding);
    dropFirstKeys(attention);
  }
  if (readsAltered(op, nullptr))
    altered.insert_range(op->getResults());
  if (auto gather = dyn_cast<GatherOp>(op))
    redirectGather(b, gather);
  for (OpOperand &use : op->getOpOperands())
    use.set(get(b, use.get(), {}));
}

void Packer::report(Verbosity verbosity) const {
  for (const Cause &cause : sets.getCauses()) {
    bool isLoss = isa<CrossEntropyOp>(cause.op);
    if (isLoss || cause.report.hasOps())
      cause.report.emit(cause.op->getLoc(),
                        isLoss ? "the selection of labelled rows"
                               : "the selection of live tokens",
                        verbosity);
  }
}

static void packRows(ModuleOp module, bool crossesAttention, bool bucket,
                     Verbosity verbosity) {
  for (func::FuncOp function : module.getOps<func::FuncOp>()) {
    if (function.isExternal())
      continue;
    Block &body = function.front();
    // The packer makes these anew, for the queries that it finds live.
    for (AssumeOp guard : llvm::make_early_inc_range(body.getOps<AssumeOp>()))
      if (crossesAttention && guard.getDescription() == kNoQueryInPadding)
        guard.erase();
    Packer packer(body, crossesAttention, bucket);
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(body)))
      packer.visit(op);
    packer.report(verbosity);
    eraseUnusedOps(body);
    guardWindows(body);
  }
}

namespace {
struct SkipIgnoredLabels
    : headwater::impl::SkipIgnoredLabelsPassBase<SkipIgnoredLabels> {
  using Base::Base;
  void runOnOperation() override {
    packRows(getOperation(), /*crossesAttention=*/false, bucket,
             {remarks, nameBlockers});
  }
};

struct PackTokens : headwater::impl::PackTokensPassBase<PackTokens> {
  using Base::Base;
  void runOnOperation() override {
    packRows(getOperation(), /*crossesAttention=*/true, bucket,
             {remarks, nameBlockers});
  }
};
} // namespace
