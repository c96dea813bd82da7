#include "Lockstep.h"

#include "../Structure.h"
#include "Segments.h"
#include "Trips.h"

#include "llvm/Support/SaveAndRestore.h"

#include <deque>
#include <map>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static constexpr StringRef kReductions[] = {"ReduceSum", "ReduceMean",
                                            "ReduceMax", "ReduceMin"};
static constexpr StringRef kReshapes[] = {"Identity", "Reshape", "Squeeze",
                                          "Unsqueeze"};
static constexpr StringRef kElementwise[] = {
    "Abs",  "Add",         "And",   "Cast",    "CastLike",
    "Div",  "Exp",         "Equal", "Greater", "GreaterOrEqual",
    "Less", "LessOrEqual", "Max",   "Min",     "Mul",
    "Neg",  "Not",         "Or",    "Relu",    "Sigmoid",
    "Sqrt", "Sub",         "Tanh",  "Where"};

static const onnx::AttributeProto *findAttribute(const onnx::NodeProto &node,
                                                 StringRef name) {
  auto found = llvm::find_if(node.attribute(), [&](const auto &attribute) {
    return attribute.name() == name;
  });
  return found == node.attribute().end() ? nullptr : &*found;
}

/// Whether equal inputs give the node equal results.
static bool isRepeatable(const onnx::NodeProto &node) {
  StringRef type = node.op_type();
  return getDomain(node.domain()).empty() && !type.starts_with("Random") &&
         !llvm::is_contained({"Bernoulli", "Dropout", "Multinomial"}, type) &&
         llvm::none_of(node.attribute(),
                       [](const auto &attribute) { return attribute.has_g(); });
}

namespace {

/// What a name of the body stands for, in all trips together.
struct Lane {
  enum Kind : uint8_t {
    /// `array`, in every trip.
    Shared,
    /// The trip's number plus `offset`, in the type and shape of `array`.
    Counter,
    /// Whether such a counter is less than the scalar `ends`.
    Test,
    /// A row of `array`.
    Each,
    /// The rows of `array` from one of `starts` to one of `ends`.
    Slice,
    /// A segment of the rows of `array`.
    Ragged,
  };

  bool isCut() const { return kind == Slice || kind == Ragged; }

  Kind kind = Shared;
  Array array;
  int64_t offset = 0;
  Array starts, ends;
  const Segments *segments = nullptr;
};

class Lockstep {
public:
  explicit Lockstep(Node &n) : n(n), b(n.b), body(n.getGraph("body")) {}
  Results run();

private:
  using Lanes = SmallVector<Lane>;

  void bindInputs();
  void countTrips();
  void addInitializers(const onnx::GraphProto &graph);
  Lanes runGraph(const onnx::GraphProto &graph);
  std::optional<Lane> find(StringRef name);
  std::optional<Lanes> findOperands(const onnx::NodeProto &node);
  Results call(const onnx::NodeProto &node, ArrayRef<Value> operands);
  std::optional<Axes> getKnown(const Lane &lane);

  /// Takes a node whose results are shared, counters or tests, which needs no
  /// count of trips.
  bool runSymbolic(const onnx::NodeProto &node);
  Lane runNode(const onnx::NodeProto &node, Lanes operands);
  void runIf(const onnx::NodeProto &node, const Lane &condition);
  Lane runElementwise(const onnx::NodeProto &node, Lanes operands);
  Lane runReshape(const onnx::NodeProto &node, Lanes operands);
  Lane runSlice(Lanes operands);
  Lane runReduction(const onnx::NodeProto &node, Lanes operands);

  /// A row for each trip. In a branch, one that is not due has zeros, so that
  /// it causes no fault and passes back no gradient.
  Array toEach(const Lane &lane);
  Lane toRagged(const Lane &lane);
  Array alignRows(const Lane &rows, const Lane &like);
  /// A shared value, or zeros in a branch that no trip takes.
  Array guardShared(Array array);
  Array choose(Array conditions, Array onTrue, Array onFalse);
  Shape withTrips(ShapeRef row) const;

  Node &n;
  GraphBuilder &b;
  const onnx::GraphProto &body;
  llvm::StringMap<Lane> lanes;
  Extent trips;
  /// The trips that take the present branch, or null.
  Array due;
  /// By their bounds and the trips that are due; one for each source's length.
  std::map<std::array<const void *, 3>, std::deque<Segments>> segments;
};

} // namespace

//===----------------------------------------------------------------------===//
// Lanes
//===----------------------------------------------------------------------===//

Shape Lockstep::withTrips(ShapeRef row) const {
  Shape shape = {trips};
  llvm::append_range(shape, row);
  return shape;
}

Array Lockstep::choose(Array conditions, Array onTrue, Array onFalse) {
  if (typeOf(onTrue) != typeOf(onFalse))
    unsupported("its branches differ in shape");
  return where(b.broadcast(conditions, shapeOf(onTrue), {0}), onTrue, onFalse);
}

Array Lockstep::toEach(const Lane &lane) {
  if (lane.isCut() || !lane.array)
    unsupported("the shape of a value differs between its trips");
  Array all = lane.array;
  if (lane.kind == Lane::Shared) {
    all = b.broadcastTo(all, withTrips(shapeOf(all)));
  } else if (lane.kind != Lane::Each) {
    all = b.iota(withTrips(shapeOf(all)), 0) + b.extent(lane.offset);
    all = lane.kind == Lane::Test ? less(all, lane.ends) : all;
  }
  return due ? choose(due, all, b.splatLike(0, all)) : all;
}

Array Lockstep::guardShared(Array array) {
  return due ? where(b.reduce(Reduction::Max, due, {0}), array, 0) : array;
}

Lane Lockstep::toRagged(const Lane &lane) {
  if (lane.kind == Lane::Ragged) {
    Lane guarded = lane;
    if (Array rows = n.refine(lane.array); due)
      guarded.array =
          choose(lane.segments->repeat(due), rows, b.splatLike(0, rows));
    return guarded;
  }
  std::array<const void *, 3> key;
  llvm::transform(ArrayRef<Value>{lane.starts, lane.ends, due}, key.begin(),
                  [](Value value) { return value.getAsOpaquePointer(); });
  auto flatten = [&](Array bounds) {
    return b.cast(b.reshape(toEach({Lane::Each, bounds}), trips),
                  b.getI64Type());
  };
  Extent length = shapeOf(lane.array)[0];
  std::deque<Segments> &known = segments[key];
  auto cuts = llvm::find_if(known, [&](const Segments &other) {
    return n.areEqual(other.getSourceLength(), length);
  });
  const Segments &own = cuts != known.end()
                            ? *cuts
                            : known.emplace_back(n, flatten(lane.starts),
                                                 flatten(lane.ends), length);
  return {
      .kind = Lane::Ragged, .array = own.take(lane.array), .segments = &own};
}

/// Slices with the same bounds must have as many rows, if an op joins them.
Array Lockstep::alignRows(const Lane &rows, const Lane &like) {
  auto isOwn = [&](const Segments &cuts) { return &cuts == rows.segments; };
  auto isLike = [&](const Segments &cuts) { return &cuts == like.segments; };
  if (llvm::none_of(llvm::make_second_range(segments), [&](const auto &alike) {
        return llvm::any_of(alike, isOwn) && llvm::any_of(alike, isLike);
      }))
    unsupported("it joins rows of different slices");
  Shape shape(shapeOf(rows.array));
  shape[0] = like.segments->countRows();
  return n.conform(rows.array, shape, "the rows of a slice");
}

std::optional<Axes> Lockstep::getKnown(const Lane &lane) {
  if (lane.kind != Lane::Shared || !lane.array || typeOf(lane.array).isFloat())
    return std::nullopt;
  std::optional<Shape> elements = n.evaluate(lane.array);
  return elements ? getConstants(*elements) : std::nullopt;
}

std::optional<Lane> Lockstep::find(StringRef name) {
  if (auto found = lanes.find(name); found != lanes.end())
    return found->second;
  if (name.empty())
    return Lane();
  if (Value outer = n.lookup(name))
    return Lane{Lane::Shared, getArray(n, outer)};
  return std::nullopt;
}

std::optional<Lockstep::Lanes>
Lockstep::findOperands(const onnx::NodeProto &node) {
  Lanes operands;
  for (StringRef name : node.input()) {
    std::optional<Lane> lane = find(name);
    if (!lane)
      return std::nullopt;
    operands.push_back(*lane);
  }
  return operands;
}

/// Imports the node once, on other operands. An omitted one is null.
Results Lockstep::call(const onnx::NodeProto &node, ArrayRef<Value> operands) {
  onnx::GraphProto graph;
  Results arguments;
  onnx::NodeProto &copy = *graph.add_node() = node;
  for (auto [index, name, operand] :
       llvm::enumerate(*copy.mutable_input(), operands)) {
    if (name.empty())
      continue;
    if (!operand)
      unsupported("it reads a sequence");
    graph.add_input()->set_name(name += "/" + std::to_string(index));
    arguments.push_back(operand);
  }
  for (const std::string &name : node.output())
    graph.add_output()->set_name(name);
  return n.call(graph, arguments);
}

//===----------------------------------------------------------------------===//
// Nodes
//===----------------------------------------------------------------------===//

bool Lockstep::runSymbolic(const onnx::NodeProto &node) {
  std::optional<Lanes> operands = findOperands(node);
  if (!operands || !isRepeatable(node) || node.output_size() != 1)
    return false;
  StringRef type = node.op_type();
  for (auto [name, lane] : llvm::zip(node.input(), *operands))
    if (!name.empty() && !lane.array)
      return false;
  auto isShared = [&](const Lane &lane) {
    return lane.kind == Lane::Shared ||
           (type == "CastLike" && &lane == &operands->back());
  };
  auto apply = [&] {
    // Sizes and axes must stay known, but an index may be out of range.
    bool looksUp = type.starts_with("Gather") && !operands->empty() &&
                   operands->front().array &&
                   typeOf(operands->front().array).isFloat();
    auto arrays =
        llvm::map_to_vector(*operands, [&](const Lane &lane) -> Value {
          Array array = lane.array;
          bool stays = !array || (!looksUp && !typeOf(array).isFloat() &&
                                  n.evaluate(array));
          return stays ? array : guardShared(array);
        });
    return getArray(n, call(node, arrays)[0]);
  };
  if (llvm::all_of(*operands, isShared)) {
    lanes[node.output(0)] = {Lane::Shared, apply()};
    return true;
  }

  Lane result = operands->front();
  if ((result.kind != Lane::Counter && result.kind != Lane::Test) ||
      !llvm::all_of(llvm::drop_begin(*operands), isShared))
    return false;
  if (!llvm::is_contained(kReshapes, type)) {
    const Lane &other = operands->back();
    if (result.kind == Lane::Test || operands->size() != 2 || !other.array ||
        typeOf(other.array).getNumElements() != 1)
      return false;
    std::optional<Axes> step = getKnown(other);
    if (type == "Less")
      result = {Lane::Test, {}, result.offset, {}, b.reshape(other.array, {})};
    else if (type == "Add" && step && llvm::isInt<32>(step->front()))
      result.offset += step->front();
    else
      return false;
  }
  result.array = apply();
  lanes[node.output(0)] = result;
  return true;
}

Lane Lockstep::runElementwise(const onnx::NodeProto &node, Lanes operands) {
  auto isLike = [&](const Lane &lane) {
    return node.op_type() == "CastLike" && &lane == &operands.back();
  };
  auto getRank = [](const Lane &lane) {
    return rankOf(lane.array) - (lane.kind == Lane::Each);
  };
  int64_t rank = 0;
  const Lane *ragged = nullptr;
  for (Lane &lane : operands) {
    if (!lane.array)
      unsupported("it reads a sequence");
    if (isLike(lane))
      continue;
    if (lane.isCut())
      ragged = &(lane = toRagged(lane));
    rank = std::max(rank, getRank(lane));
  }

  Results arrays;
  for (const Lane &lane : operands) {
    if (isLike(lane)) {
      arrays.push_back(lane.array);
    } else if (ragged) {
      if (lane.kind == Lane::Ragged && getRank(lane) == rank)
        arrays.push_back(alignRows(lane, *ragged));
      else if (lane.kind == Lane::Shared &&
               (getRank(lane) < rank || shapeOf(lane.array)[0] == 1))
        arrays.push_back(guardShared(lane.array));
      else
        unsupported("it joins a slice with a value of another shape");
    } else {
      Array all = toEach(lane);
      Shape shape(shapeOf(all));
      shape.insert(shape.begin() + 1, rank + 1 - shape.size(), 1);
      arrays.push_back(b.reshape(all, shape));
    }
  }
  return {.kind = ragged ? Lane::Ragged : Lane::Each,
          .array = getArray(n, call(node, arrays)[0]),
          .segments = ragged ? ragged->segments : nullptr};
}

Lane Lockstep::runReshape(const onnx::NodeProto &node, Lanes operands) {
  if (node.op_type() == "Identity")
    return operands[0];
  auto apply = [&](Array input) {
    Results arrays = {input};
    for (const Lane &lane : llvm::drop_begin(operands)) {
      if (lane.kind != Lane::Shared)
        unsupported("the shape of a value differs between its trips");
      arrays.push_back(lane.array);
    }
    return getArray(n, call(node, arrays)[0]);
  };
  if (!operands[0].isCut()) {
    Array all = toEach(operands[0]);
    Array row = b.splat(0, typeOf(all).withShape(shapeOf(all).drop_front()));
    return {Lane::Each, b.reshape(all, withTrips(shapeOf(apply(row))))};
  }
  // The rows must stay on the first axis, however many they are.
  Lane rows = toRagged(operands[0]);
  Shape twoRows(shapeOf(rows.array));
  twoRows[0] = 2;
  if (node.op_type() != "Unsqueeze" ||
      shapeOf(apply(b.splat(0, typeOf(rows.array).withShape(twoRows))))[0] != 2)
    unsupported("it reshapes a slice");
  rows.array = apply(rows.array);
  return rows;
}

Lane Lockstep::runSlice(Lanes operands) {
  operands.resize(5);
  const Lane &source = operands[0], &start = operands[1], &end = operands[2];
  auto isOmittedOr = [&](const Lane &lane, int64_t value) {
    return !lane.array || getKnown(lane) == Axes{value};
  };
  if (source.kind != Lane::Shared || !source.array ||
      rankOf(source.array) == 0 || !isOmittedOr(operands[3], 0) ||
      !isOmittedOr(operands[4], 1))
    unsupported("it slices other than the rows of an outer value");

  int64_t size = end.offset - start.offset;
  if (start.kind == Lane::Counter && end.kind == Lane::Counter &&
      start.offset >= 0 && size > 0 &&
      isProvablyAtMost(trips - 1 + end.offset, shapeOf(source.array)[0])) {
    Shape shape = {trips, size};
    Array rows = b.iota(shape, 0) + b.iota(shape, 1) + b.extent(start.offset);
    return {Lane::Each, b.take(source.array, rows, 0)};
  }
  auto getBounds = [&](const Lane &lane) {
    Array bounds = lane.kind == Lane::Each ? lane.array : toEach(lane);
    if (shapeOf(bounds).drop_front() != ShapeRef{1} ||
        !(elementTypeOf(bounds).isInteger(32) ||
          elementTypeOf(bounds).isInteger(64)))
      unsupported("a bound of a slice is not one integer");
    return bounds;
  };
  return {Lane::Slice, source.array, 0, getBounds(start), getBounds(end)};
}

Lane Lockstep::runReduction(const onnx::NodeProto &node, Lanes operands) {
  std::optional<Axes> axes;
  if (const onnx::AttributeProto *listed = findAttribute(node, "axes"))
    axes.emplace(listed->ints().begin(), listed->ints().end());
  else if (operands.size() > 1)
    axes = getKnown(operands[1]);
  if (!operands[0].isCut() || axes != Axes{0})
    unsupported("it reduces other than the rows of a slice");

  Lane rows = toRagged(operands[0]);
  StringRef type = node.op_type();
  Array result =
      type == "ReduceSum" ? rows.segments->sum(rows.array)
      : type == "ReduceMean"
          ? rows.segments->mean(rows.array)
          : rows.segments->findExtreme(rows.array, type == "ReduceMax");
  const onnx::AttributeProto *keeps = findAttribute(node, "keepdims");
  return {Lane::Each, !keeps || keeps->i() ? insertAxis(result, 1) : result};
}

Lane Lockstep::runNode(const onnx::NodeProto &node, Lanes operands) {
  StringRef type = node.op_type();
  if (!isRepeatable(node) || node.output_size() != 1 || operands.empty())
    unsupported("its body has a {0} node", type);
  if (llvm::is_contained(kElementwise, type))
    return runElementwise(node, operands);
  if (llvm::is_contained(kReshapes, type))
    return runReshape(node, operands);
  if (llvm::is_contained(kReductions, type))
    return runReduction(node, operands);
  if (type == "Slice")
    return runSlice(operands);
  if (type == "SequenceInsert" && !operands[0].array && operands.size() > 1)
    return {Lane::Each, toEach(operands[1])};

  const onnx::AttributeProto *axis = findAttribute(node, "axis");
  if (type != "Gather" || operands.size() != 2 ||
      operands[0].kind != Lane::Shared || (axis && axis->i() != 0))
    unsupported("its body has a {0} node", type);
  Lane result = operands[1].isCut() ? toRagged(operands[1])
                                    : Lane{Lane::Each, toEach(operands[1])};
  result.array = getArray(n, call(node, {operands[0].array, result.array})[0]);
  return result;
}

void Lockstep::runIf(const onnx::NodeProto &node, const Lane &condition) {
  Array conditions = n.reshape(toEach(condition), trips);
  auto runBranch = [&](StringRef name, Array takes) {
    const onnx::AttributeProto *branch = findAttribute(node, name);
    if (!branch || branch->g().output_size() != node.output_size())
      unsupported("a branch has the wrong outputs");
    // The other branch may define the same names.
    llvm::SaveAndRestore outerLanes(lanes);
    llvm::SaveAndRestore outerDue(due, due ? due & takes : takes);
    addInitializers(branch->g());
    Lanes results = runGraph(branch->g());
    for (Lane &lane : results)
      if (lane.kind != Lane::Slice)
        lane = {Lane::Each, toEach(lane)};
    return results;
  };
  Lanes onTrue = runBranch("then_branch", conditions),
        onFalse = runBranch("else_branch", ~conditions);
  for (auto [name, first, second] : llvm::zip(node.output(), onTrue, onFalse)) {
    if (first.kind == Lane::Slice && second.kind == Lane::Slice &&
        Value(first.array) == second.array)
      lanes[name] = {Lane::Slice, first.array, 0,
                     choose(conditions, first.starts, second.starts),
                     choose(conditions, first.ends, second.ends)};
    else
      lanes[name] = {Lane::Each,
                     choose(conditions, toEach(first), toEach(second))};
  }
}

//===----------------------------------------------------------------------===//
// The loop
//===----------------------------------------------------------------------===//

void Lockstep::addInitializers(const onnx::GraphProto &graph) {
  onnx::GraphProto constants;
  *constants.mutable_initializer() = graph.initializer();
  for (const onnx::TensorProto &tensor : graph.initializer())
    constants.add_output()->set_name(tensor.name());
  for (auto [tensor, value] :
       llvm::zip(graph.initializer(), n.call(constants, {})))
    lanes[tensor.name()] = {Lane::Shared, getArray(n, value)};
}

Lockstep::Lanes Lockstep::runGraph(const onnx::GraphProto &graph) {
  for (const onnx::NodeProto &node : graph.node()) {
    // Some nodes of the body itself have run, in order to count the trips.
    if (node.output().empty() || (!due && lanes.contains(node.output(0))) ||
        runSymbolic(node))
      continue;
    std::optional<Lanes> operands = findOperands(node);
    if (!operands)
      unsupported("a value is not defined");
    if (node.op_type() == "If" && operands->size() == 1)
      runIf(node, operands->front());
    else
      lanes[node.output(0)] = runNode(node, *operands);
  }
  return llvm::map_to_vector(graph.output(), [&](const auto &output) {
    return find(output.name()).value_or(Lane());
  });
}

/// A sequence is a shared lane without an array.
void Lockstep::bindInputs() {
  if (body.input_size() != std::max<int64_t>(n.getNumInputs(), 2) ||
      body.output_size() < body.input_size() - 1)
    unsupported("its body has the wrong inputs or outputs");
  lanes[body.input(0).name()] = {Lane::Counter, b.extent(0)};
  lanes[body.input(1).name()] = {Lane::Shared, b.scalar(1, b.getI1Type())};
  for (int index = 2; index < body.input_size(); ++index) {
    Lane &lane = lanes[body.input(index).name()];
    if (n.appendsOnce("body", index, index - 1) && n.getSequence(index).empty())
      continue;
    Array first = getArray(n, n.value(index));
    std::optional<Axes> start = getKnown({Lane::Shared, first});
    if (!start || start->size() != 1 || !elementTypeOf(first).isInteger(64))
      unsupported("it carries a value from trip to trip");
    lane = {Lane::Counter, first, start->front()};
  }
  addInitializers(body);
}

void Lockstep::countTrips() {
  for (const onnx::NodeProto &node : body.node())
    runSymbolic(node);
  Array limit =
      n.has(0) ? max(b.cast(n.scalar(0), b.getI64Type()), 0) : Array();
  if (n.has(1)) {
    Lane goesOn = find(body.output(0).name()).value_or(Lane());
    if (goesOn.kind == Lane::Test) {
      Array most = b.extent(Extent::kMaxSymbol);
      Array tested =
          max(clamp(goesOn.ends, -most, most) + b.extent(1 - goesOn.offset), 1);
      limit = limit ? min(limit, tested) : tested;
    } else if (getKnown(goesOn) != Axes{1}) {
      unsupported("its data stops it");
    }
    if (limit)
      limit = limit * b.cast(n.scalar(1), b.getI64Type());
  }
  if (!limit)
    unsupported("it does not end");
  trips = n.toExtent(limit);
}

Results Lockstep::run() {
  bindInputs();
  countTrips();
  Results outputs;
  Lanes results = runGraph(body);
  for (int index = 1; index < body.output_size(); ++index) {
    const Lane &result = results[index];
    if (index + 1 >= body.input_size()) {
      outputs.push_back(toEach(result));
      continue;
    }
    const Lane &first = lanes[body.input(index + 1).name()];
    if (first.kind != Lane::Counter)
      outputs.push_back(n.makeRows(toEach(result)));
    else if (result.kind == Lane::Counter && result.offset == first.offset + 1)
      outputs.push_back(first.array + b.extent(trips));
    else
      unsupported("it carries a value from trip to trip");
  }
  if (segments.empty())
    unsupported("it reduces no slices");
  return outputs;
}

std::optional<Results> onnx_import::importInLockstep(Node &n) {
  const onnx::GraphProto &body = n.getGraph("body");
  if (findOperands(body, {"Slice"}).empty() ||
      findOperands(body, kReductions).empty())
    return std::nullopt;
  return n.attempt([&] { return Lockstep(n).run(); });
}
