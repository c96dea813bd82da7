#include "Importer.h"

#include "Rules.h"
#include "Structure.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

Value Scope::lookup(StringRef name) const {
  for (const Scope *scope = this; scope; scope = scope->parent)
    if (auto found = scope->values.find(name); found != scope->values.end())
      return found->second;
  return {};
}

Importer::Importer(ModelFile &file, MLIRContext &context,
                   const ImportOptions &options,
                   const llvm::StringSet<> &lifted)
    : file(file), model(file.getProto()), options(options), lifted(lifted),
      module(ModuleOp::create(UnknownLoc::get(&context))),
      b(Model::create(*module).getReturn(), this) {
  for (const onnx::OperatorSetIdProto &opset : model.opset_import())
    opsets[getDomain(opset.domain())] = opset.version();
  for (const onnx::FunctionProto &function : model.functions())
    functions[getFunctionKey(function)] = &function;
  for (const auto *infos :
       {&model.graph().value_info(), &model.graph().output()})
    for (const onnx::ValueInfoProto &info : *infos)
      declaredTypes[info.name()] = &info.type();
}

//===----------------------------------------------------------------------===//
// Values
//===----------------------------------------------------------------------===//

void Importer::notifyOperationInserted(Operation *op, OpBuilder::InsertPoint) {
  ops.push_back(op);
}

static void checkSize(ArrayType type) {
  if (type.getRank() > 2 * kMaxRank)
    reject("a result has {0} axes; the limit is {1}", type.getRank(), kMaxRank);
  Extent size = 1;
  for (Extent extent : type.getShape()) {
    if (extent.isConstant() && extent.getOffset() < 0)
      reject("a result has the negative shape {0}", toString(type.getShape()));
    size *= std::max<int64_t>(extent.getConstant().value_or(1), 1);
  }
  if (size.getOffset() > Extent::kMaxSymbol)
    reject("a result has the shape {0}, whose size overflows",
           toString(type.getShape()));
}

Evaluator &Importer::catchUp() {
  if (numEvaluated == ops.size())
    return evaluator;
  std::string problem;
  ScopedDiagnosticHandler handler(
      b.getContext(), [&](Diagnostic &error) { problem = error.str(); });
  for (; numEvaluated < ops.size(); ++numEvaluated) {
    Operation *op = ops[numEvaluated];
    for (Type type : op->getResultTypes())
      if (auto array = dyn_cast<ArrayType>(type))
        checkSize(array);
    if (failed(op->getName().verifyInvariants(op)))
      reject("its inputs do not fit: {0}", problem);
    evaluator.addOp(op);
  }
  return evaluator;
}

Array Importer::refine(Value value) {
  return b.reshape(value, facts.simplify(shapeOf(value)));
}

Value Importer::fold(Value value) {
  auto type = dyn_cast<ArrayType>(value.getType());
  if (!type || isa_and_present<ConstantOp, ExtentOp>(value.getDefiningOp()))
    return value;
  std::optional<Shape> extents = catchUp().getExtents(value);
  if (!extents)
    return value;
  std::optional<SmallVector<int64_t>> constants = getConstants(*extents);
  Type elementType = type.getElementType();
  if (!constants)
    return b.cast(
        b.make<ExtentOp>(type.withElementType(b.getI64Type()), *extents),
        elementType);
  SmallVector<APInt> elements;
  for (int64_t constant : *constants)
    elements.push_back(
        APInt(64, constant).trunc(elementType.getIntOrFloatBitWidth()));
  return b.constant(DenseElementsAttr::get(
      RankedTensorType::get(*getConstants(type.getShape()), elementType),
      elements));
}

//===----------------------------------------------------------------------===//
// Extents
//===----------------------------------------------------------------------===//

void Importer::require(Extent lhs, Extent rhs, StringRef problem) {
  if (facts.areEqual(lhs, rhs))
    return;
  if (isProvablyUnequal(lhs, rhs))
    reject("{0}", problem);
  std::string message =
      llvm::formatv("node '{0}' ({1}): {2}", nodeName, nodeType, problem);
  b.create<RequireOp>(lhs, rhs, message);
  if (facts.add({lhs, rhs, nodeName, message}) && !hasCount(lhs - rhs))
    learnt = true;
}

void Importer::dropRequirements(const Mark &mark) {
  catchUp();
  for (Operation *&op : MutableArrayRef(ops).drop_front(mark.numOps))
    if (isa_and_present<RequireOp>(op))
      std::exchange(op, nullptr)->erase();
  facts.truncate(mark.numFacts);
  learnt = mark.learnt;
}

std::vector<Facts::Equation> Importer::getEquations() const {
  std::vector<Facts::Equation> equations;
  for (const Facts::Equation &equation : facts.getEquations())
    if (!hasCount(equation.lhs) && !hasCount(equation.rhs))
      equations.push_back(equation);
  return equations;
}

Extent Importer::newCount(StringRef hint) {
  Extent count = Extent::count((hint + "_" + Twine(numCounts++)).str());
  facts.declare(count);
  return count;
}

std::optional<int64_t> Importer::getExampleValue(Extent extent) const {
  bool isKnown = !hasCount(extent);
  int64_t value = extent.evaluate([&](StringRef symbol) {
    isKnown &= exampleSizes.contains(symbol);
    return exampleSizes.lookup(symbol);
  });
  return isKnown ? std::optional(value) : std::nullopt;
}

//===----------------------------------------------------------------------===//
// Calls
//===----------------------------------------------------------------------===//

Results Importer::callGraph(const onnx::GraphProto &graph, const Scope &outer,
                            ArrayRef<Value> arguments) {
  if (std::ssize(arguments) != graph.input_size())
    reject("its subgraph has {0} inputs, but is given {1}", graph.input_size(),
           arguments.size());
  if (!graph.sparse_initializer().empty())
    unsupported("its subgraph has a sparse initializer");
  Scope scope{.parent = &outer,
              .opsets = outer.opsets,
              .prefix = nodeName + "/",
              .depth = outer.depth + 1,
              .isPartOfNode = true,
              .isAnonymous = outer.isAnonymous};
  for (const onnx::TensorProto &tensor : graph.initializer())
    scope.values[tensor.name()] = importConstant(tensor);
  for (auto [input, argument] : llvm::zip(graph.input(), arguments))
    scope.values[input.name()] = argument;
  importNodes(graph.node(), scope);

  Results results;
  for (const onnx::ValueInfoProto &output : graph.output()) {
    results.push_back(scope.lookup(output.name()));
    if (!results.back())
      reject("nothing defines its subgraph's output '{0}'", output.name());
  }
  return results;
}

using Attributes = llvm::StringMap<const onnx::AttributeProto *>;

/// Puts the attributes of a call in the place of references to them.
static void bindAttributes(onnx::NodeProto &node, const Attributes &given) {
  google::protobuf::RepeatedPtrField<onnx::AttributeProto> bound;
  for (onnx::AttributeProto &attribute : *node.mutable_attribute()) {
    if (attribute.ref_attr_name().empty()) {
      if (attribute.has_g())
        for (onnx::NodeProto &inner : *attribute.mutable_g()->mutable_node())
          bindAttributes(inner, given);
      bound.Add(std::move(attribute));
    } else if (const auto *value = given.lookup(attribute.ref_attr_name())) {
      *bound.Add() = *value;
      bound.rbegin()->set_name(attribute.name());
    }
  }
  *node.mutable_attribute() = std::move(bound);
}

Results Importer::callFunction(const onnx::FunctionProto &function,
                               const onnx::NodeProto &call, const Scope &caller,
                               Scope scope) {
  if (call.input_size() > function.input_size())
    reject("it has {0} inputs, but takes at most {1}", call.input_size(),
           function.input_size());
  scope.opsets = caller.opsets;
  scope.depth = caller.depth + 1;
  for (const onnx::OperatorSetIdProto &opset : function.opset_import()) {
    scope.opsets[getDomain(opset.domain())] = opset.version();
    if (!scope.isPartOfNode)
      opsets.try_emplace(getDomain(opset.domain()), opset.version());
  }
  for (auto [formal, actual] : llvm::zip(function.input(), call.input()))
    scope.values[formal] = caller.lookup(actual);

  Attributes attributes;
  for (const auto *list : {&function.attribute_proto(), &call.attribute()})
    for (const onnx::AttributeProto &attribute : *list)
      attributes[attribute.name()] = &attribute;
  Nodes body = function.node();
  for (onnx::NodeProto &node : body)
    bindAttributes(node, attributes);
  importNodes(body, scope);

  Results results;
  for (const std::string &output : function.output())
    results.push_back(scope.lookup(output));
  return results;
}

//===----------------------------------------------------------------------===//
// Nodes
//===----------------------------------------------------------------------===//

Results Importer::applyRule(const onnx::NodeProto &node, const Scope &scope) {
  if (const auto *function = functions.lookup(getFunctionKey(node)))
    return callFunction(
        *function, node, scope,
        {.prefix = nodeName + "/", .isPartOfNode = scope.isPartOfNode});

  if (isGradientNode(node))
    return importGradient(node, scope);

  StringRef domain = getDomain(node.domain());
  if (domain.empty() && !scope.opsets.contains(domain))
    reject("the model names no opset for the default domain");
  const Rule *rule = RuleTable::get().find(domain, node.op_type());
  if (!rule)
    return expand(node, scope);

  size_t firstOp = ops.size();
  Node view(*this, node, scope, scope.opsets.lookup(domain));
  Results results = rule->apply(view);
  checkAttributesAreKnown(node, scope, *rule, view);
  catchUp();
  if (!view.isWhole() || scope.depth > 0)
    return results;

  WholeNode whole{b.getLoc(), node.op_type(), serialize(node)};
  llvm::copy_if(ArrayRef(ops).drop_front(firstOp),
                std::back_inserter(whole.ops), std::identity());
  for (const std::string &name : node.input())
    if (!name.empty())
      whole.inputs.push_back(scope.lookup(name));
  for (StringRef name : getCaptures(node)) {
    whole.inputs.push_back(scope.lookup(name));
    whole.captures.emplace_back(name);
  }
  for (auto [name, result] : llvm::zip(node.output(), results))
    if (!name.empty() && result)
      whole.outputs.push_back(result);
  if (!whole.outputs.empty())
    wholeNodes.push_back(std::move(whole));
  return results;
}

Results Importer::applyOnce(const onnx::NodeProto &node, const Scope &scope) {
  if (scope.isPartOfNode || !node.attribute().empty() ||
      node.output_size() != 1 || !getDomain(node.domain()).empty())
    return applyRule(node, scope);
  decltype(counted)::key_type key = {node.op_type(), {}};
  for (const std::string &name : node.input())
    key.second.push_back(scope.lookup(name).getAsOpaquePointer());
  if (auto found = counted.find(key); found != counted.end())
    return found->second;

  int64_t counts = numCounts, streams = numStreams;
  Results results = applyRule(node, scope);
  if (numCounts != counts && numStreams == streams)
    counted[key] = results;
  return results;
}

Results Importer::importNode(const onnx::NodeProto &node, const Scope &scope) {
  Mark mark = getMark();
  try {
    Results results = applyOnce(node, scope);
    for (Value &result : results)
      if (result)
        result = fold(result);
    catchUp();
    return results;
  } catch (const Unsupported &reason) {
    if (scope.isPartOfNode)
      throw;
    // What is left of the attempt has no uses, and goes at the end.
    dropRequirements(mark);
    return importOpaque(node, scope, reason.what());
  }
}

void Importer::importNodes(const Nodes &nodes, Scope &scope) {
  if (scope.depth > 2 * kMaxNesting)
    reject("subgraphs and function calls are nested more than {0} deep",
           kMaxNesting);
  llvm::SaveAndRestore outerName(nodeName), outerType(nodeType);
  for (const onnx::NodeProto &node : nodes) {
    // A Constant node may have become a weight.
    if (node.output_size() == 1 && scope.values.contains(node.output(0)))
      continue;
    if (!scope.isAnonymous) {
      nodeName = scope.prefix + getNodeName(node);
      nodeType = node.op_type();
    }
    Location outer = b.getLoc();
    auto restore = llvm::make_scope_exit([&] { b.setLoc(outer); });
    b.setLoc(NameLoc::get(b.getStringAttr(nodeName)));
    try {
      if (++numNodes > kMaxNodes && scope.isPartOfNode)
        unsupported("unrolled, the model has more than {0} nodes", kMaxNodes);
      Results results = importNode(node, scope);
      for (auto [index, name] : llvm::enumerate(node.output())) {
        if (name.empty())
          continue;
        if (index >= results.size() || !results[index])
          reject("it has no output {0} to call '{1}'", index, name);
        scope.values[name] = results[index];
      }
    } catch (Malformed &error) {
      if (error.namesNode)
        throw;
      Malformed named(llvm::formatv("node '{0}' ({1}): {2}", nodeName, nodeType,
                                    error.what()));
      named.namesNode = true;
      throw Malformed(named);
    }
  }
}

//===----------------------------------------------------------------------===//
// The model
//===----------------------------------------------------------------------===//

void Importer::setModuleAttributes(ModuleOp module) {
  NamedAttrList versions;
  for (const auto &[domain, version] : opsets)
    versions.set(domain.empty() ? "ai.onnx" : domain,
                 b.getI64IntegerAttr(version));
  module->setAttr("onnx.opsets", versions.getDictionary(b.getContext()));
  module->setAttr("onnx.ir_version", b.getI64IntegerAttr(model.ir_version()));
  module->setAttr("onnx.graph_name", b.getStringAttr(model.graph().name()));
  if (!inlinedInitializers.empty())
    module->setAttr("onnx.fixed", b.getStrArrayAttr(inlinedInitializers));

  if (options.takeNotes && file.getRoles().empty()) {
    noteSharing();
    noteProvenance();
    noteMerged();
    noteScalars();
    noteRoundNumbers();
  }
  if (options.takeNotes && !notes.empty())
    module->setAttr("onnx.notes", formatNotes());

  onnx::ModelProto extras;
  *extras.mutable_metadata_props() = model.metadata_props();
  // An export no longer names the exporter that some guesses rest on.
  Provenance settled = provenance;
  if (isFolded())
    for (const std::string &name : guessedBuffers)
      settled.isParameter.try_emplace(name, false);
  if (!settled.isParameter.empty())
    settled.writeTo(*extras.mutable_graph());
  if (!model.doc_string().empty())
    extras.set_doc_string(model.doc_string());
  if (!model.domain().empty())
    extras.set_domain(model.domain());
  if (model.model_version())
    extras.set_model_version(model.model_version());
  // Calls are inlined, except in the subgraphs of nodes that are kept.
  module.walk([&](Operation *op) {
    if (op->hasAttr("captures") && extras.functions().empty())
      *extras.mutable_functions() = model.functions();
  });
  if (extras.ByteSizeLong())
    module->setAttr("onnx.extras", b.getStringAttr(extras.SerializeAsString()));
}

OwningOpRef<ModuleOp> Importer::run(ArrayRef<Facts::Equation> known) {
  Scope scope{.opsets = opsets};
  addInputs(scope);
  for (const Facts::Equation &equation : known) {
    b.setLoc(NameLoc::get(b.getStringAttr(equation.node)));
    b.create<RequireOp>(equation.lhs, equation.rhs, equation.message);
    facts.add(equation);
  }
  Model result = Model::get(*module);
  for (BlockArgument input : result.getArguments()) {
    b.setLoc(input.getLoc());
    if (isa<ArrayType>(input.getType()))
      scope.values[graph::getName(input)] = refine(input);
  }
  addWeights(scope);
  importNodes(model.graph().node(), scope);
  catchUp();

  SmallVector<Model::Result> results;
  for (const onnx::ValueInfoProto &output : model.graph().output())
    results.push_back({output.name(), scope.lookup(output.name())});
  if (Value inner = scope.lookup(options.output);
      inner && llvm::none_of(results, [&](const Model::Result &output) {
        return output.name == options.output;
      }))
    results.push_back({options.output, inner});
  for (auto [weight, value] : updates)
    if (std::string name = graph::getName(weight); value)
      results.push_back({name + "_new", value, name});
  result.setResults(results);
  finishGradients();
  settleRoles();
  applyDeclaredRoles(result);
  wrapNodes(wholeNodes);
  eraseUnused(result);
  setModuleAttributes(*module);
  return std::move(module);
}
