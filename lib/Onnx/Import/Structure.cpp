#include "Structure.h"

#include "Errors.h"
#include "ModelFile.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/Support/GlobPattern.h"

using namespace llvm;
using namespace headwater;
using namespace headwater::onnx_import;
using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

std::string onnx_import::getNodeName(const onnx::NodeProto &node) {
  if (!node.name().empty())
    return node.name();
  for (const std::string &output : node.output())
    if (!output.empty())
      return node.op_type() + "_" + output;
  return node.op_type();
}

StringRef onnx_import::getDomain(StringRef domain) {
  return domain == "ai.onnx" ? "" : domain;
}

static std::string getKey(StringRef domain, StringRef name,
                          StringRef overload) {
  return (getDomain(domain) + "::" + name + "::" + overload).str();
}

std::string onnx_import::getFunctionKey(const onnx::FunctionProto &function) {
  return getKey(function.domain(), function.name(), function.overload());
}

std::string onnx_import::getFunctionKey(const onnx::NodeProto &call) {
  return getKey(call.domain(), call.op_type(), call.overload());
}

bool onnx_import::matches(StringRef pattern, StringRef name) {
  if (pattern == name)
    return true;
  if (pattern.find_first_of("*?[") == StringRef::npos)
    return false;
  Expected<GlobPattern> glob = GlobPattern::create(pattern);
  return glob ? glob->match(name) : !errorToBool(glob.takeError());
}

bool onnx_import::matchesAny(ArrayRef<std::string> patterns, StringRef name) {
  return any_of(patterns,
                [&](StringRef pattern) { return matches(pattern, name); });
}

StringSet<> onnx_import::findOperands(const onnx::GraphProto &graph,
                                      ArrayRef<StringRef> opTypes) {
  StringSet<> names;
  for (const onnx::NodeProto &node : graph.node()) {
    if (is_contained(opTypes, node.op_type()))
      names.insert_range(node.input());
    for (const onnx::AttributeProto &attribute : node.attribute())
      if (attribute.has_g())
        names.insert_range(findOperands(attribute.g(), opTypes).keys());
  }
  return names;
}

/// The names that a graph has before its first node runs.
static StringSet<> getGivenNames(const onnx::GraphProto &graph) {
  StringSet<> names, inputs;
  auto add = [](StringSet<> &set, StringRef name, StringRef kind) {
    if (name.empty())
      reject("an {0} has no name", kind);
    if (!set.insert(name).second)
      reject("two {0}s are named '{1}'", kind, name);
  };
  for (const onnx::TensorProto &tensor : graph.initializer())
    add(names, tensor.name(), "initializer");
  for (const onnx::SparseTensorProto &tensor : graph.sparse_initializer())
    add(names, tensor.values().name(), "initializer");
  for (const onnx::ValueInfoProto &input : graph.input()) {
    add(inputs, input.name(), "input");
    names.insert(input.name());
  }
  return names;
}

SmallVector<StringRef> onnx_import::getCaptures(const onnx::NodeProto &node) {
  SetVector<StringRef, SmallVector<StringRef>> captures;
  for (const onnx::AttributeProto &attribute : node.attribute()) {
    if (!attribute.has_g())
      continue;
    const onnx::GraphProto &graph = attribute.g();
    StringSet<> local = getGivenNames(graph);
    for (const onnx::NodeProto &inner : graph.node())
      local.insert(inner.output().begin(), inner.output().end());
    auto use = [&](StringRef name) {
      if (!name.empty() && !local.contains(name))
        captures.insert(name);
    };
    for (const onnx::NodeProto &inner : graph.node()) {
      for_each(inner.input(), use);
      for_each(getCaptures(inner), use);
    }
    for (const onnx::ValueInfoProto &output : graph.output())
      use(output.name());
  }
  return captures.takeVector();
}

//===----------------------------------------------------------------------===//
// Order
//===----------------------------------------------------------------------===//

/// Moves a node only if it stands after one that reads it.
static void sortByProducers(Nodes &nodes,
                            ArrayRef<SmallVector<int, 2>> producers) {
  enum class State : uint8_t { New, Open, Done };
  std::vector<State> states(nodes.size(), State::New);
  Nodes sorted;
  SmallVector<std::pair<int, size_t>> stack;
  auto open = [&](int index) {
    if (states[index] == State::Open)
      reject("the graph has a cycle: node '{0}' depends on its own output",
             getNodeName(nodes[index]));
    if (states[index] == State::New) {
      states[index] = State::Open;
      stack.emplace_back(index, 0);
    }
  };
  for (int root : seq(nodes.size())) {
    open(root);
    while (!stack.empty()) {
      auto &[index, next] = stack.back();
      if (next < producers[index].size()) {
        open(producers[index][next++]);
        continue;
      }
      states[index] = State::Done;
      sorted.Add(std::move(nodes[index]));
      stack.pop_back();
    }
  }
  nodes = std::move(sorted);
}

/// In a subgraph, a name without a definition is one for the outer graph to
/// find.
static void sortNodes(Nodes &nodes, const StringSet<> &given,
                      ArrayRef<StringRef> outputs, bool isSubgraph) {
  StringMap<int> definers;
  for (int index : seq(nodes.size())) {
    for (const std::string &name : nodes[index].output())
      if (!name.empty() &&
          (given.contains(name) || !definers.try_emplace(name, index).second))
        reject("node '{0}' writes '{1}', which is already defined",
               getNodeName(nodes[index]), name);
    for (onnx::AttributeProto &attribute : *nodes[index].mutable_attribute())
      if (attribute.has_g())
        sortNodes(*attribute.mutable_g()->mutable_node(),
                  getGivenNames(attribute.g()), {}, /*isSubgraph=*/true);
  }

  std::vector<SmallVector<int, 2>> producers(nodes.size());
  for (int index : seq(nodes.size())) {
    SmallVector<StringRef> used = getCaptures(nodes[index]);
    append_range(used, nodes[index].input());
    for (StringRef name : used) {
      if (auto found = definers.find(name); found != definers.end())
        producers[index].push_back(found->second);
      else if (!name.empty() && !isSubgraph && !given.contains(name))
        reject("node '{0}' reads '{1}', which no input, initializer or node "
               "defines",
               getNodeName(nodes[index]), name);
    }
  }
  for (StringRef name : outputs)
    if (!definers.contains(name) && !given.contains(name))
      reject("no input, initializer or node defines the output '{0}'", name);
  sortByProducers(nodes, producers);
}

//===----------------------------------------------------------------------===//
// Limits
//===----------------------------------------------------------------------===//

namespace {
/// Counts nodes as if every call were inlined, without inlining any.
class NodeCounter {
public:
  explicit NodeCounter(const onnx::ModelProto &model) {
    for (const onnx::FunctionProto &function : model.functions())
      functions[getFunctionKey(function)].proto = &function;
  }

  int64_t count(const Nodes &nodes, int depth);

private:
  struct Function {
    const onnx::FunctionProto *proto;
    std::optional<int64_t> size;
    bool isOpen = false;
  };

  int64_t count(Function &function, int depth);

  StringMap<Function> functions;
};
} // namespace

int64_t NodeCounter::count(Function &function, int depth) {
  if (function.size)
    return *function.size;
  if (std::exchange(function.isOpen, true))
    reject("function '{0}' is recursive", function.proto->name());
  function.size = count(function.proto->node(), depth);
  return *function.size;
}

int64_t NodeCounter::count(const Nodes &nodes, int depth) {
  if (depth > kMaxNesting)
    reject("subgraphs and function calls are nested more than {0} deep",
           kMaxNesting);
  int64_t total = nodes.size();
  for (const onnx::NodeProto &node : nodes) {
    for (const onnx::AttributeProto &attribute : node.attribute())
      if (attribute.has_g())
        total += count(attribute.g().node(), depth + 1);
    if (auto it = functions.find(getFunctionKey(node)); it != functions.end())
      total += count(it->second, depth + 1);
    if (total > kMaxNodes)
      reject("the model has more than {0} nodes, with its functions inlined",
             kMaxNodes);
  }
  return total;
}

void onnx_import::sortAndCheck(onnx::ModelProto &model) {
  onnx::GraphProto &graph = *model.mutable_graph();
  NodeCounter(model).count(graph.node(), 0);
  if (graph.output().empty())
    reject("the graph has no outputs");
  SmallVector<StringRef> outputs;
  for (const onnx::ValueInfoProto &output : graph.output())
    outputs.push_back(output.name());
  sortNodes(*graph.mutable_node(), getGivenNames(graph), outputs,
            /*isSubgraph=*/false);

  for (onnx::FunctionProto &function : *model.mutable_functions()) {
    StringSet<> inputs;
    inputs.insert(function.input().begin(), function.input().end());
    sortNodes(*function.mutable_node(), inputs,
              to_vector_of<StringRef>(function.output()),
              /*isSubgraph=*/false);
  }
}
