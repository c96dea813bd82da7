#include "Trips.h"

#include "headwater/Dialect/Graph/Loop.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

Array onnx_import::getArray(Node &n, Value value) {
  if (!isa<ArrayType>(value.getType()))
    unsupported("a value in its subgraph is not a tensor of known rank");
  return n.refine(n.b(value));
}

Array onnx_import::pickAt(Node &n, Array x, int64_t axis, Array position) {
  if (std::optional<Shape> known = n.evaluate(position))
    return pick(x, axis, known->front());
  // A device makes the first trip even along an axis that turns out empty.
  bool mayMiss = n.mustUnroll() && hasCount(shapeOf(x)[axis]);
  return n.b.take(x, position, axis, mayMiss ? Bounds::Skip : Bounds::Check);
}

Array onnx_import::flip(Array x) {
  Extent length = shapeOf(x)[0];
  return x.getBuilder().sliceAxis(x, 0, max(length - 1, 0), length, -1);
}

static void checkCarried(size_t numResults, size_t numCarried) {
  if (numResults < numCarried)
    reject("its body has too few outputs for the {0} values that it carries",
           numCarried);
}

void Unrolled::add(Node &n, ArrayRef<Value> results) {
  checkCarried(results.size(), carried.size());
  llvm::copy(results.take_front(carried.size()), carried.begin());
  results = results.drop_front(carried.size());
  stacked.resize(results.size());
  for (auto [all, result] : llvm::zip(stacked, results))
    all.push_back(getArray(n, result));
}

Trace onnx_import::traceTrip(Node &n, ArrayRef<Value> carried, Body body) {
  SmallVector<Type> types = {ArrayType::get({}, n.b.getI64Type())};
  for (Value value : carried) {
    getArray(n, value);
    types.push_back(value.getType());
  }
  return n.trace(types, [&](ArrayRef<Value> arguments) {
    Results results = body(n.b(arguments[0]), arguments.drop_front());
    checkCarried(results.size(), carried.size());
    for (Value &result : results)
      result = getArray(n, result);
    for (auto [next, first] : llvm::zip(results, carried)) {
      if (next.getType() != getArray(n, first).getType())
        unsupported("a value that it carries changes from {0} to {1}",
                    toString(shapeOf(first)), toString(shapeOf(next)));
      next = n.b.reshape(next, shapeOf(first));
    }
    return results;
  });
}

static void walkCounts(Operation *op, function_ref<void(Extent)> visit) {
  walkExtents(op, [&](Extent extent) { extent.walkSymbols(visit); });
}

/// The ops of `trace` that `yielded` needs, in order.
static SmallVector<Operation *> findNeeded(const Trace &trace,
                                           ArrayRef<Value> yielded) {
  DenseSet<Value> values(llvm::from_range, yielded);
  DenseSet<Extent> counts;
  SmallVector<Operation *> needed;
  for (Operation *op : llvm::reverse(trace.ops)) {
    auto read = dyn_cast<ReadExtentOp>(op);
    if (read ? !counts.contains(read.getCount())
             : llvm::none_of(op->getResults(), [&](Value result) {
                 return values.contains(result);
               }))
      continue;
    needed.push_back(op);
    values.insert_range(op->getOperands());
    walkCounts(op, [&](Extent count) { counts.insert(count); });
  }
  std::ranges::reverse(needed);
  return needed;
}

Results onnx_import::roll(Node &n, const Trace &trace, Extent trips,
                          ArrayRef<Value> carried, ArrayRef<Value> yielded,
                          bool stops) {
  // What every trip computes alike stays outside, if a trip is sure to be made.
  bool hoists = isProvablyLess(0, trips) && !stops;
  auto buildTrip = [&](GraphBuilder &inner, ValueRange arguments) {
    IRMapping values;
    values.map(trace.arguments, arguments);
    DenseSet<Extent> counts;
    for (Operation *op : findNeeded(trace, yielded)) {
      bool varies = !hoists || isa<RandomMaskOp, RandomUniformOp>(op) ||
                    op->getNumRegions() ||
                    llvm::any_of(op->getOperands(), [&](Value operand) {
                      return values.contains(operand);
                    });
      walkCounts(op, [&](Extent count) { varies |= counts.contains(count); });
      if (!varies)
        continue;
      inner.clone(*op, values);
      if (auto read = dyn_cast<ReadExtentOp>(op))
        counts.insert(read.getCount());
    }
    return llvm::map_to_vector(
        yielded, [&](Value value) { return values.lookupOrDefault(value); });
  };
  return llvm::to_vector_of<Value>(
      buildLoop(n.b, trips, carried, buildTrip, stops).getResults());
}

/// Unrolls more trips than the example needs. One that is not due repeats the
/// first, which can cause no fault of its own, and is then undone.
static Results repeatWithRoom(Node &n, Extent trips, ArrayRef<Value> first,
                              Body body) {
  int64_t needed = n.measure(trips).value_or(0);
  int64_t room = std::clamp(2 * needed, kOpenTrips, kMaxTrips);
  if (needed > room)
    unsupported("it has {0} steps, and only 1 to {1} are unrolled", needed,
                kMaxTrips);
  n.requireAtMost(trips, room, "the count of its steps");

  Unrolled unrolled{Results(first)};
  for (int64_t trip = 0; trip < room && !isProvablyAtMost(trips, trip);
       ++trip) {
    Array isDue = less(n.b.extent(trip), n.b.extent(trips));
    auto ifDue = [&](Value value, Value otherwise) -> Value {
      Array other = getArray(n, otherwise);
      return where(
          isDue,
          n.conform(getArray(n, value), shapeOf(other), "a carried value"),
          other);
    };
    Results given;
    for (auto [last, start] : llvm::zip(unrolled.carried, first))
      given.push_back(ifDue(last, start));
    Results results = body(where(isDue, n.b.extent(trip), 0), given);
    for (auto [next, last] : llvm::zip(results, unrolled.carried))
      next = ifDue(next, last);
    unrolled.add(n, results);
  }
  for (ArrayRef<Array> rows : unrolled.stacked)
    unrolled.carried.push_back(n.b.sliceAxis(stack(n, rows, 0), 0, 0, trips));
  return unrolled.carried;
}

Results onnx_import::repeat(Node &n, Extent trips, ArrayRef<Value> carried,
                            Body body) {
  std::optional<int64_t> known = n.getExampleValue(trips);
  if (known == 0) {
    // Only the shapes of the stacks are needed.
    n.fix(trips, "the count of its steps");
    Results results(carried);
    Trace trace = n.trace(
        ArrayType::get({}, n.b.getI64Type()),
        [&](ArrayRef<Value> trip) { return body(n.b(trip[0]), carried); });
    checkCarried(trace.results.size(), carried.size());
    for (Value row : llvm::drop_begin(trace.results, carried.size())) {
      Shape shape = {0};
      llvm::append_range(shape, shapeOf(getArray(n, row)));
      results.push_back(n.b.splat(0, typeOf(row).withShape(shape)));
    }
    return results;
  }
  if (!n.mustUnroll() && (!known || *known > kMaxTrips)) {
    Trace trace = traceTrip(n, carried, body);
    return roll(n, trace, trips, carried, trace.results);
  }
  if (!known && hasCount(trips))
    return repeatWithRoom(n, trips, carried, body);
  Unrolled unrolled{Results(carried)};
  for (int64_t trip : llvm::seq(getTripCount(n, trips)))
    unrolled.add(n, body(n.b.extent(trip), unrolled.carried));
  for (ArrayRef<Array> rows : unrolled.stacked)
    unrolled.carried.push_back(stack(n, rows, 0));
  return unrolled.carried;
}
