// If, Loop and Scan: as straight lines of ops where that can be, else as loops.

#include "Lockstep.h"
#include "Trips.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// The truth of a scalar, if it is known or the example shows it.
static std::optional<bool> decide(Node &n, Array condition) {
  std::optional<Shape> known = n.evaluate(condition);
  if (!known || !n.getExampleValue(known->front()))
    return std::nullopt;
  return n.fix(known->front(), "the condition") != 0;
}

static Array toInteger(Array x) {
  return x.getBuilder().cast(x, x.getBuilder().getI64Type());
}

/// `onTrue` if the scalar `condition` holds, and otherwise `onFalse`.
static Value choose(Node &n, Array condition, Value onTrue, Value onFalse) {
  GraphBuilder &b = n.b;
  Array first = getArray(n, onTrue), second = getArray(n, onFalse);
  if (rankOf(first) != rankOf(second))
    unsupported("the shape of a result is {0} or {1}, as the data decides",
                toString(shapeOf(first)), toString(shapeOf(second)));
  // Both are padded to a shape that holds either.
  Shape origin(rankOf(first), 0), both, chosen;
  for (auto [lhs, rhs] : llvm::zip(shapeOf(first), shapeOf(second))) {
    both.push_back(max(lhs, rhs));
    chosen.push_back(lhs == rhs ? lhs
                                : n.readExtent(where(condition, b.extent(lhs),
                                                     b.extent(rhs))));
  }
  return b.slice(
      where(condition, b.pad(first, both, origin), b.pad(second, both, origin)),
      origin, chosen);
}

//===----------------------------------------------------------------------===//
// If
//===----------------------------------------------------------------------===//

/// The results of a branch, which mean nothing unless it `isDue`.
static Results importBranch(Node &n, Array isDue, StringRef branch) {
  if (std::optional<Results> results = n.callIf(isDue, branch, {}))
    return *results;
  // It must not run in vain, so it becomes a loop of one trip or none.
  Trace trace = traceTrip(
      n, {}, [&](Array, ArrayRef<Value>) { return n.call(branch, {}); });
  Results zeros;
  for (Value result : trace.results)
    zeros.push_back(n.b.splatLike(0, result));
  return roll(n, trace, n.readExtent(toInteger(isDue)), zeros, trace.results);
}

static Results importIf(Node &n) {
  Array condition = n.scalar(0);
  if (std::optional<bool> known = decide(n, condition))
    return n.call(*known ? "then_branch" : "else_branch", {});

  n.keepWhole();
  Results onTrue = importBranch(n, condition, "then_branch");
  Results onFalse = importBranch(n, ~condition, "else_branch");
  if (onTrue.size() != onFalse.size())
    reject("its branches have {0} and {1} outputs", onTrue.size(),
           onFalse.size());
  for (auto [result, other] : llvm::zip(onTrue, onFalse))
    result = choose(n, condition, result, other);
  return onTrue;
}

//===----------------------------------------------------------------------===//
// Loop
//===----------------------------------------------------------------------===//

namespace {
/// A Loop node, seen as a body whose first carried value is the condition. A
/// sequence that the body only appends to is seen as a stack.
class Loop {
public:
  explicit Loop(Node &n);
  /// Makes the trips one by one, for as long as each is known to be due or not.
  std::optional<Results> unrollKnown();
  /// Makes every trip that may be due, and undoes those that are not.
  Results unrollGuarded();
  Results roll();

private:
  /// With `isDue`, the trip may be in vain.
  Results makeTrip(Array trip, ArrayRef<Value> carried, Array isDue = {});
  /// The node's outputs, from the last carried values and the stacks.
  Results finish(ArrayRef<Value> results);
  void stackSequences();

  Node &n;
  GraphBuilder &b;
  Array always, limit;
  Results first;
  /// For each input that ONNX carries, whether it is stacked here.
  SmallVector<bool> isStacked;
};
} // namespace

Loop::Loop(Node &n) : n(n), b(n.b), always(b.scalar(1, b.getI1Type())) {
  limit = b.extent(Extent::kMaxSymbol);
  if (n.has(0))
    limit = clamp(toInteger(n.scalar(0)), b.extent(0), limit);
  first.push_back(n.has(1) ? n.scalar(1) : always);
  for (int64_t index : getRange(2, n.getNumInputs()))
    first.push_back(n.value(index));
  isStacked.resize(first.size() - 1);
}

void Loop::stackSequences() {
  first.resize(1);
  for (int64_t index : getRange(2, n.getNumInputs())) {
    isStacked[index - 2] =
        n.appendsOnce("body", index, index - 1) && n.getSequence(index).empty();
    if (!isStacked[index - 2])
      first.push_back(n.value(index));
  }
}

Results Loop::makeTrip(Array trip, ArrayRef<Value> carried, Array isDue) {
  Results arguments = {trip, always};
  carried.consume_front();
  for (auto [i, stacks] : llvm::enumerate(isStacked))
    arguments.push_back(stacks ? n.value(2 + static_cast<int64_t>(i))
                               : carried.consume_front());
  std::optional<Results> given =
      isDue ? n.callIf(isDue, "body", arguments) : n.call("body", arguments);
  if (!given)
    unsupported("its body works only for some shapes");
  if (given->size() <= isStacked.size())
    reject("its body has too few outputs for a condition and the {0} values "
           "that it carries",
           isStacked.size());

  n.markStates(2, ArrayRef(arguments).drop_front(2),
               ArrayRef(*given).drop_front());

  Results results = {n.has(1) ? n.reshape(getArray(n, given->front()), {})
                              : always};
  Results appended;
  for (auto [stacks, value] : llvm::zip(isStacked, llvm::drop_begin(*given))) {
    if (stacks)
      appended.append(n.getElements(value));
    else
      results.push_back(value);
  }
  results.append(appended);
  results.append(given->begin() + 1 + std::ssize(isStacked), given->end());
  return results;
}

Results Loop::finish(ArrayRef<Value> results) {
  ArrayRef<Value> carried = results.slice(1, first.size() - 1);
  ArrayRef<Value> stacks = results.drop_front(first.size());
  Results outputs;
  for (bool isSequence : isStacked)
    outputs.push_back(isSequence ? n.makeRows(b(stacks.consume_front()))
                                 : carried.consume_front());
  llvm::append_range(outputs, stacks);
  return outputs;
}

std::optional<Results> Loop::unrollKnown() {
  std::optional<Shape> bound = n.evaluate(limit);
  if (!bound || !n.getExampleValue(bound->front()))
    return std::nullopt;
  int64_t count = n.fix(bound->front(), "the count of its trips"), trip = 0;
  if (!n.has(1) && count > kMaxTrips)
    return std::nullopt;
  Unrolled unrolled{first};
  for (; trip < count; ++trip) {
    std::optional<bool> isDue = decide(n, b(unrolled.carried[0]));
    if (!isDue || trip == kMaxTrips)
      return std::nullopt;
    if (!*isDue)
      break;
    unrolled.add(n, makeTrip(b.extent(trip), unrolled.carried));
  }
  if (trip == 0)
    return finish(repeat(n, 0, first, [&](Array i, ArrayRef<Value> carried) {
      return makeTrip(i, carried);
    }));
  for (ArrayRef<Array> rows : unrolled.stacked)
    unrolled.carried.push_back(stack(n, rows, 0));
  return finish(unrolled.carried);
}

Results Loop::unrollGuarded() {
  stackSequences();
  std::optional<Shape> bound = n.evaluate(limit);
  int64_t count =
      bound ? n.getExampleValue(bound->front()).value_or(INT64_MAX) : INT64_MAX;
  if (count > kMaxTrips)
    count = kOpenTrips;
  Unrolled unrolled{first};
  Array made = b.extent(0);
  auto isDue = [&](int64_t trip) {
    return b(unrolled.carried[0]) & less(b.extent(trip), limit);
  };
  for (int64_t trip : llvm::seq(count)) {
    Array due = isDue(trip);
    // A number that the model does not promise may be no index into anything.
    Array number = b.extent(trip);
    if (bound != Shape{count})
      number = where(due, number, 0);
    Results results = makeTrip(number, unrolled.carried, due);
    for (auto [next, old] : llvm::zip(results, unrolled.carried))
      next = choose(n, due, next, old);
    unrolled.add(n, results);
    made = made + toInteger(due);
  }
  Extent trips = n.readExtent(made + toInteger(isDue(count)));
  if (bound != Shape{count})
    n.requireAtMost(trips, count, "the count of its trips");
  for (ArrayRef<Array> rows : unrolled.stacked)
    unrolled.carried.push_back(b.sliceAxis(stack(n, rows, 0), 0, 0, trips));
  return finish(unrolled.carried);
}

Results Loop::roll() {
  stackSequences();
  Trace trace = traceTrip(n, first, [&](Array trip, ArrayRef<Value> carried) {
    return makeTrip(trip, carried);
  });
  Extent trips = n.toExtent(limit * toInteger(b(first[0])));
  if (n.evaluate(b(trace.results[0])) != Shape{1}) {
    // One loop counts the trips, and another makes that many.
    if (trace.isRandom())
      unsupported("it draws random numbers, and its data stops it");
    Trace counting = trace;
    Results carried = first, yielded = trace.results;
    carried.push_back(b.extent(0));
    yielded.resize(first.size());
    Array made = b(trace.arguments[0]) + 1;
    counting.ops.push_back(made.getDefiningOp());
    yielded.push_back(made);
    trips = n.readExtent(b(
        onnx_import::roll(n, counting, trips, carried, yielded, /*stops=*/true)
            .back()));
  }
  return finish(onnx_import::roll(n, trace, trips, first, trace.results));
}

static Results importLoop(Node &n) {
  n.keepWhole();
  if (std::optional<Results> results = importInLockstep(n))
    return *results;
  Loop loop(n);
  if (std::optional<Results> results = loop.unrollKnown())
    return *results;
  return n.mustUnroll() ? loop.unrollGuarded() : loop.roll();
}

//===----------------------------------------------------------------------===//
// Scan
//===----------------------------------------------------------------------===//

/// Scans `inputs`, of which the first are the initial state.
static Results scan(Node &n, ArrayRef<Array> inputs, StringRef directions) {
  int64_t numScanned = n.getInt("num_scan_inputs");
  if (numScanned < 1 || numScanned > std::ssize(inputs))
    reject("it scans {0} of {1} inputs", numScanned, inputs.size());
  auto getSetting = [&](StringRef name, size_t index) {
    Axes values = n.getInts(name);
    return index < values.size() ? values[index] : 0;
  };
  ArrayRef<Array> scanned = inputs.take_back(numScanned);
  Axes axes;
  Extent length;
  for (auto [i, input] : llvm::enumerate(scanned)) {
    axes.push_back(
        normalizeAxis(getSetting("scan_input_axes", i), rankOf(input)));
    Extent own = shapeOf(input)[axes.back()];
    length = i ? n.equate(own, length, "the length of a scanned input") : own;
  }

  auto state = llvm::to_vector_of<Value>(inputs.drop_back(numScanned));
  Results results =
      repeat(n, length, state, [&](Array trip, ArrayRef<Value> carried) {
        Results arguments(carried);
        for (auto [i, input] : llvm::enumerate(scanned))
          arguments.push_back(pickAt(n, input, axes[i],
                                     getSetting(directions, i)
                                         ? n.b.extent(length - 1) - trip
                                         : trip));
        Results next = n.call("body", arguments);
        n.markStates(n.getNumInputs() - std::ssize(inputs), carried, next);
        return next;
      });
  for (auto [i, result] :
       llvm::enumerate(llvm::drop_begin(results, state.size()))) {
    Array rows = n.b(result);
    result = moveAxis(
        getSetting("scan_output_directions", i) ? flip(rows) : rows, 0,
        normalizeAxis(getSetting("scan_output_axes", i), rankOf(rows)));
  }
  return results;
}

static Results importScan(Node &n) {
  n.keepWhole();
  if (n.opset >= 9)
    return scan(n, n.inputs(), "scan_input_directions");

  // In opset 8, everything has a batch axis.
  if (n.has(0))
    unsupported("its sequences have lengths of their own");
  Extent batch = shapeOf(n.inputOfRankAtLeast(1, 1))[0];
  return repeat(n, batch, {}, [&](Array row, ArrayRef<Value>) {
    SmallVector<Array> inputs;
    for (int64_t index : getRange(1, n.getNumInputs())) {
      Array input = n.inputOfRankAtLeast(index, 1);
      n.equate(shapeOf(input)[0], batch, "the batch of an input");
      inputs.push_back(pickAt(n, input, 0, row));
    }
    return scan(n, inputs, "directions");
  });
}

void onnx_import::addControlFlowRules(RuleTable &table) {
  table.add("If", importIf)
      .note("The branches must agree in rank, unless the condition is known");
  table.add("Loop", importLoop);
  table.add("Scan", importScan);
}
