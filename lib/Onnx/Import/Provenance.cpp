#include "Provenance.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace llvm;
using namespace headwater;
using namespace headwater::onnx_import;

/// A line for each input, such as "p_fc_bias: PARAMETER target='fc.bias'".
static constexpr StringLiteral kSignatureKey =
    "pkg.torch.export.ExportedProgram.graph_signature";
/// All that a value was computed from, such as "['fc.weight', 'val_3']".
static constexpr StringLiteral kFoldedKey =
    "pkg.onnxscript.optimizer.folded_from";
/// The call that a node comes from, with inputs such as "%p_fc_bias".
static constexpr StringLiteral kNodeKey = "pkg.torch.onnx.fx_node";
/// Headwater's own record has a name in each line.
static constexpr StringLiteral kParametersKey = "headwater.parameters",
                               kBuffersKey = "headwater.buffers";

static SmallVector<StringRef> listQuoted(StringRef text) {
  SmallVector<StringRef> pieces, quoted;
  text.split(pieces, '\'');
  for (size_t i = 1; i < pieces.size(); i += 2)
    quoted.push_back(pieces[i]);
  return quoted;
}

/// The exporter's names of the values that its nodes were made to read.
static StringSet<> findMentioned(const onnx::GraphProto &graph) {
  StringSet<> names;
  for (const onnx::NodeProto &node : graph.node())
    for (StringRef rest : llvm::split(getMetadata(node, kNodeKey), '%'))
      names.insert(
          rest.take_while([](char c) { return isAlnum(c) || c == '_'; }));
  return names;
}

Provenance::Provenance(const onnx::GraphProto &graph) {
  for (StringRef key : {kParametersKey, kBuffersKey})
    for (StringRef name : llvm::split(getMetadata(graph, key), '\n'))
      isParameter[name] = key == kParametersKey;
  isParameter.erase("");

  StringMap<bool> inputs;
  SmallVector<std::pair<StringRef, StringRef>> parameters;
  for (StringRef line : llvm::split(getMetadata(graph, kSignatureKey), '\n')) {
    auto [head, target] = line.split(" target=");
    for (StringRef name : listQuoted(target))
      if ((inputs[name] = head.consume_back(": PARAMETER")))
        parameters.emplace_back(name, head);
  }
  // A model without parameters may still be trained, through its constants.
  if (parameters.empty())
    return;

  // A batch norm that is folded into "conv.weight" leaves "conv.weight_bias".
  auto stemsFromParameter = [&](StringRef name) {
    return inputs.lookup(inputs.contains(name) ? name : name.rsplit('_').first);
  };
  StringSet<> present;
  for (const onnx::TensorProto &tensor : graph.initializer())
    present.insert(tensor.name());
  isParameter = inputs;
  // How many initializers each value has been folded into.
  StringMap<int> folded;
  SmallVector<std::pair<StringRef, SmallVector<StringRef>>> folds;
  for (const onnx::ValueInfoProto &info : graph.value_info()) {
    SmallVector<StringRef> sources = listQuoted(getMetadata(info, kFoldedKey));
    if (sources.empty() || !present.contains(info.name()))
      continue;
    for (StringRef source : sources)
      ++folded[source];
    folds.emplace_back(info.name(), sources);
  }
  for (const auto &[name, sources] : folds) {
    bool isTrained = any_of(sources, stemsFromParameter);
    auto isInput = [&](StringRef source) { return inputs.contains(source); };
    if (isTrained && count_if(sources, isInput) > 1)
      mixed.emplace_back(name);
    if (any_of(sources, [&](StringRef source) {
          return inputs.lookup(source) &&
                 folded.lookup(source) + present.contains(source) > 1;
        }))
      split.emplace_back(name);
    else
      isParameter.try_emplace(name, isTrained);
  }

  // Older exporters do not say what they have folded. Their transposed weights
  // would all seem lost.
  bool explainsAll = all_of(graph.initializer(), [&](const auto &tensor) {
    return tensor.dims_size() < 2 || isParameter.contains(tensor.name());
  });
  if (folded.empty() && !explainsAll)
    return;
  StringSet<> mentioned = findMentioned(graph);
  for (auto [name, placeholder] : parameters)
    if (mentioned.contains(placeholder) && !present.contains(name) &&
        !folded.contains(name))
      lost.emplace_back(name);
  if (folded.empty() && !lost.empty())
    return;

  // What remains was added later, or is a number from an op's formula.
  StringSet<> readByOthers;
  for (const onnx::NodeProto &node : graph.node())
    if (getMetadata(node, kNodeKey).empty())
      readByOthers.insert_range(node.input());
  for (const onnx::TensorProto &tensor : graph.initializer())
    if (count(tensor.dims(), 1) == tensor.dims_size() &&
        !readByOthers.contains(tensor.name()) &&
        !is_contained(split, tensor.name()))
      isParameter.try_emplace(tensor.name(), stemsFromParameter(tensor.name()));
}

void Provenance::writeTo(onnx::GraphProto &graph) const {
  for (StringRef key : {kParametersKey, kBuffersKey}) {
    SmallVector<StringRef> names;
    for (const auto &[name, isTrained] : isParameter)
      if (isTrained == (key == kParametersKey))
        names.push_back(name);
    if (names.empty())
      continue;
    sort(names);
    onnx::StringStringEntryProto &entry = *graph.add_metadata_props();
    entry.set_key(key.str());
    entry.set_value(join(names, "\n"));
  }
}
