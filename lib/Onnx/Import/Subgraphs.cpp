// How a rule imports the subgraphs of its node.

#include "Importer.h"
#include "Structure.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

const onnx::GraphProto &Node::getGraph(StringRef attribute) const {
  return find(attribute, onnx::AttributeProto::GRAPH, /*required=*/true)->g();
}

Value Node::lookup(StringRef name) const { return scope.lookup(name); }

Results Node::call(const onnx::GraphProto &graph, ArrayRef<Value> arguments) {
  return importer.callGraph(graph, scope, arguments);
}

Results Node::call(StringRef attribute, ArrayRef<Value> arguments) {
  return call(getGraph(attribute), arguments);
}

std::optional<Results> Node::attempt(function_ref<Results()> build) {
  Importer::Mark mark = importer.getMark();
  try {
    return build();
  } catch (const Unsupported &) {
    importer.dropRequirements(mark);
  } catch (const Malformed &) {
    importer.dropRequirements(mark);
  }
  return std::nullopt;
}

std::optional<Results> Node::callIf(Array isDue, StringRef attribute,
                                    ArrayRef<Value> arguments) {
  auto guard = [&](Value value) -> Value {
    if (!isa<ArrayType>(value.getType()) || importer.catchUp().isKnown(value))
      return value;
    Value guarded = where(isDue, b(value), 0);
    importer.unguarded.insert({guarded, importer.unguard(value)});
    importer.catchUp().addAlias(guarded, value);
    return guarded;
  };
  Scope guarded{.parent = &scope,
                .opsets = scope.opsets,
                .depth = scope.depth,
                .isAnonymous = scope.isAnonymous};
  for (StringRef name : getCaptures(proto))
    if (Value value = scope.lookup(name))
      guarded.values[name] = guard(value);

  Importer::Mark mark = importer.getMark();
  Results results = importer.callGraph(getGraph(attribute), guarded,
                                       llvm::map_to_vector(arguments, guard));
  // A device checks what the subgraph requires of shapes, due or not.
  if (mustUnroll() || importer.facts.getEquations().size() == mark.numFacts)
    return results;
  importer.dropRequirements(mark);
  return std::nullopt;
}

Value Importer::unguard(Value value) const {
  Value original = unguarded.lookup(value);
  return original ? original : value;
}

void Importer::withoutGuards(function_ref<void()> analyze) {
  SmallVector<std::pair<OpOperand *, Value>> changes;
  auto change = [&](OpOperand &use, Value value) {
    changes.emplace_back(&use, use.get());
    use.set(value);
  };
  for (auto [guarded, original] : unguarded)
    for (OpOperand &use : llvm::make_early_inc_range(guarded.getUses()))
      change(use, original);
  // A guard is no reader either.
  for (auto [guarded, original] : unguarded)
    if (auto guard = guarded.getDefiningOp<WhereOp>())
      change(guard->getOpOperand(1), guard->getOperand(2));
  analyze();
  for (auto [use, value] : llvm::reverse(changes))
    use->set(value);
}

bool Node::mustUnroll() const { return importer.options.unrollLoops; }

bool Trace::isRandom() const {
  return llvm::any_of(ops, [](Operation *op) {
    return op
        ->walk([](Operation *inner) {
          return WalkResult(
              success(!isa<RandomMaskOp, RandomUniformOp>(inner)));
        })
        .wasInterrupted();
  });
}

Trace Node::trace(TypeRange types,
                  function_ref<Results(ArrayRef<Value>)> build) {
  Trace trace;
  for (Type type : types)
    trace.arguments.push_back(
        b.make<UnrealizedConversionCastOp>(type, ValueRange()));
  Importer::Mark mark = importer.getMark();
  trace.results = build(trace.arguments);
  importer.dropRequirements(mark);

  DenseSet<Extent> counts;
  for (Operation *op : ArrayRef(importer.ops).drop_front(mark.numOps)) {
    if (auto read = dyn_cast_if_present<ReadExtentOp>(op))
      counts.insert(read.getCount());
    if (op)
      trace.ops.push_back(op);
  }
  for (Value result : trace.results)
    if (isa<ArrayType>(result.getType()))
      for (Extent extent : shapeOf(result))
        extent.walkSymbols([&](Extent symbol) {
          if (counts.contains(symbol))
            unsupported("the shape {0} of a result depends on its subgraph",
                        toString(shapeOf(result)));
        });
  return trace;
}

bool Node::appendsOnce(StringRef attribute, int64_t input,
                       int64_t output) const {
  const onnx::GraphProto &graph = getGraph(attribute);
  if (input >= graph.input_size() || output >= graph.output_size())
    return false;
  StringRef sequence = graph.input(static_cast<int>(input)).name();
  llvm::StringSet<> versions = {sequence};
  auto isVersion = [&](StringRef name) { return versions.contains(name); };
  int numAppended = 0;
  for (const onnx::NodeProto &node : graph.node()) {
    if (llvm::none_of(node.input(), isVersion) &&
        llvm::none_of(getCaptures(node), isVersion))
      continue;
    bool appends = node.op_type() == "SequenceInsert" &&
                   (node.input_size() == 2 ||
                    (node.input_size() == 3 && node.input(2).empty()));
    if ((!appends && node.op_type() != "Identity") || node.output_size() != 1 ||
        node.input(0) != sequence)
      return false;
    numAppended += appends;
    sequence = node.output(0);
    versions.insert(sequence);
  }
  return numAppended == 1 &&
         graph.output(static_cast<int>(output)).name() == sequence &&
         llvm::count_if(graph.output(), [&](const auto &value) {
           return isVersion(value.name());
         }) == 1;
}
