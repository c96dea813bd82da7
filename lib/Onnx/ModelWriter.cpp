// Frames initializers in protobuf's wire format by hand, so that their elements
// go from a mapping straight to the file.

#include "ModelWriter.h"

#include "llvm/Support/LEB128.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/Path.h"

#include <absl/status/status_macros.h>
#include <onnx/defs/parser.h>
#include <onnx/defs/printer.h>

#include <cstring>
#include <sstream>

using namespace headwater;
using onnx::TensorProto;

/// Shape inference reads small tensors, and only from the model's own file.
static constexpr size_t kMinExternalBytes = 1024;
/// Lets a reader map a tensor of the data file.
static constexpr size_t kExternalAlignment = 4096;

Initializer::Initializer(const std::string &name, const Tensor &tensor)
    : data(std::make_shared<Tensor>(tensor), tensor.getBytes().data()),
      size(tensor.getBytes().size()) {
  header.set_name(name);
  header.set_data_type(static_cast<int>(tensor.getDType()));
  header.mutable_dims()->Add(tensor.getShape().begin(),
                             tensor.getShape().end());
}

void headwater::referToData(TensorProto &tensor, const std::string &location,
                            uint64_t offset, std::optional<uint64_t> length) {
  tensor.set_data_location(TensorProto::EXTERNAL);
  auto record = [&](const char *key, const std::string &value) {
    onnx::StringStringEntryProto &entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  };
  record("location", location);
  record("offset", std::to_string(offset));
  if (length)
    record("length", std::to_string(*length));
}

static absl::Status refuse(const std::string &path, const std::string &reason) {
  return absl::InvalidArgumentError(path + ": " + reason);
}

static void embed(onnx::GraphProto &graph, const Initializer &initializer) {
  TensorProto &tensor = *graph.add_initializer() = initializer.header;
  tensor.set_raw_data(initializer.data.get(), initializer.size);
}

//===----------------------------------------------------------------------===//
// Text
//===----------------------------------------------------------------------===//

/// Moves `raw_data`, which holds elements of the type T, to `field`.
template <typename T, typename Field>
static void unpack(TensorProto &tensor, Field *field) {
  const std::string &raw = tensor.raw_data();
  for (size_t at = 0; at + sizeof(T) <= raw.size(); at += sizeof(T)) {
    T element;
    std::memcpy(&element, &raw[at], sizeof(T));
    field->Add(element);
  }
  tensor.clear_raw_data();
}

/// ONNX's printer reads `raw_data` for only a few element types.
static void unpack(TensorProto &tensor) {
  if (!tensor.has_raw_data())
    return;
  switch (tensor.data_type()) {
  case TensorProto::FLOAT:
  case TensorProto::COMPLEX64:
    return unpack<float>(tensor, tensor.mutable_float_data());
  case TensorProto::DOUBLE:
  case TensorProto::COMPLEX128:
    return unpack<double>(tensor, tensor.mutable_double_data());
  case TensorProto::INT64:
    return unpack<int64_t>(tensor, tensor.mutable_int64_data());
  case TensorProto::UINT64:
    return unpack<uint64_t>(tensor, tensor.mutable_uint64_data());
  case TensorProto::UINT32:
    return unpack<uint32_t>(tensor, tensor.mutable_uint64_data());
  case TensorProto::INT32:
    return unpack<int32_t>(tensor, tensor.mutable_int32_data());
  case TensorProto::INT16:
    return unpack<int16_t>(tensor, tensor.mutable_int32_data());
  case TensorProto::UINT16:
  case TensorProto::FLOAT16:
  case TensorProto::BFLOAT16:
    return unpack<uint16_t>(tensor, tensor.mutable_int32_data());
  case TensorProto::INT8:
    return unpack<int8_t>(tensor, tensor.mutable_int32_data());
  default:
    return unpack<uint8_t>(tensor, tensor.mutable_int32_data());
  }
}

static void unpackAll(onnx::GraphProto &root) {
  std::vector<onnx::GraphProto *> graphs = {&root};
  while (!graphs.empty()) {
    onnx::GraphProto &graph = *graphs.back();
    graphs.pop_back();
    for (TensorProto &tensor : *graph.mutable_initializer())
      unpack(tensor);
    for (onnx::NodeProto &node : *graph.mutable_node()) {
      for (onnx::AttributeProto &attribute : *node.mutable_attribute()) {
        if (attribute.has_t())
          unpack(*attribute.mutable_t());
        if (attribute.has_g())
          graphs.push_back(attribute.mutable_g());
      }
    }
  }
}

static absl::Status addText(OutputFiles &files, onnx::ModelProto &model,
                            std::span<const Initializer> initializers,
                            const std::string &path) {
  for (const Initializer &initializer : initializers)
    embed(*model.mutable_graph(), initializer);
  unpackAll(*model.mutable_graph());
  std::ostringstream os;
  os.precision(std::numeric_limits<double>::max_digits10);
  os << model << '\n';
  std::string text = std::move(os).str();

  onnx::ModelProto parsed;
  auto status = onnx::OnnxParser::Parse(parsed, text.c_str());
  if (!status.IsOK())
    return refuse(path, "ONNX's text format cannot hold this model; write a "
                        ".onnx file instead\n" +
                            status.ErrorMessage().substr(0, 400));
  return files.add(path, std::as_bytes(std::span(text)));
}

//===----------------------------------------------------------------------===//
// Binary
//===----------------------------------------------------------------------===//

/// What precedes the `size` bytes of a string or a message in `field`.
static std::string getFrame(int field, uint64_t size) {
  constexpr int lengthDelimited = 2;
  std::string frame;
  llvm::raw_string_ostream os(frame);
  llvm::encodeULEB128(field << 3 | lengthDelimited, os);
  llvm::encodeULEB128(size, os);
  return frame;
}

/// What precedes the elements of an initializer in a graph.
static std::string getPrefix(const Initializer &initializer) {
  std::string fields =
      initializer.header.SerializeAsString() +
      getFrame(TensorProto::kRawDataFieldNumber, initializer.size);
  return getFrame(onnx::GraphProto::kInitializerFieldNumber,
                  fields.size() + initializer.size) +
         fields;
}

static uint64_t getFramedSize(std::span<const Initializer> initializers) {
  uint64_t size = 0;
  for (const Initializer &initializer : initializers)
    size += getPrefix(initializer).size() + initializer.size;
  return size;
}

static absl::Status writeBinary(onnx::ModelProto &model,
                                std::span<const Initializer> initializers,
                                OutputFile &file) {
  std::string graph = model.graph().SerializeAsString();
  model.clear_graph();
  ABSL_RETURN_IF_ERROR(
      file.write(model.SerializeAsString() +
                 getFrame(onnx::ModelProto::kGraphFieldNumber,
                          graph.size() + getFramedSize(initializers))));
  ABSL_RETURN_IF_ERROR(file.write(graph));
  for (const Initializer &initializer : initializers) {
    ABSL_RETURN_IF_ERROR(file.write(getPrefix(initializer)));
    ABSL_RETURN_IF_ERROR(file.write(initializer.getBytes()));
  }
  return absl::OkStatus();
}

/// Writes the elements to `file`, and adds references to them to `graph`.
static absl::Status writeExternal(onnx::GraphProto &graph,
                                  std::span<const Initializer> initializers,
                                  llvm::StringRef location, OutputFile &file) {
  uint64_t end = 0;
  for (const Initializer &initializer : initializers) {
    if (initializer.size < kMinExternalBytes) {
      embed(graph, initializer);
      continue;
    }
    uint64_t offset = llvm::alignTo(end, kExternalAlignment);
    ABSL_RETURN_IF_ERROR(file.write(std::string(offset - end, '\0')));
    ABSL_RETURN_IF_ERROR(file.write(initializer.getBytes()));
    end = offset + initializer.size;

    referToData(*graph.add_initializer() = initializer.header, location.str(),
                offset, initializer.size);
  }
  return absl::OkStatus();
}

absl::Status headwater::addModel(OutputFiles &files, onnx::ModelProto model,
                                 std::span<const Initializer> initializers,
                                 const std::string &path, uint64_t maxBytes) {
  // The graph's own frame grows with it, by a few bytes at most.
  constexpr uint64_t slack = 16;
  bool fits =
      model.ByteSizeLong() + getFramedSize(initializers) + slack <= maxBytes;
  if (llvm::sys::path::extension(path) == ".onnxtxt")
    return fits ? addText(files, model, initializers, path)
                : refuse(path, "the model is too large for text; write a "
                               ".onnx file instead");

  ABSL_ASSIGN_OR_RETURN(OutputFile * file, files.add(path));
  if (fits)
    return writeBinary(model, initializers, *file);

  std::string dataPath = path + ".data";
  ABSL_ASSIGN_OR_RETURN(OutputFile * data, files.add(dataPath));
  ABSL_RETURN_IF_ERROR(writeExternal(*model.mutable_graph(), initializers,
                                     llvm::sys::path::filename(dataPath),
                                     *data));
  if (model.ByteSizeLong() > maxBytes)
    return refuse(path, "the graph is too large for an ONNX file, even "
                        "without its weights");
  return writeBinary(model, {}, *file);
}

absl::Status headwater::writeModel(onnx::ModelProto model,
                                   std::span<const Initializer> initializers,
                                   const std::string &path, uint64_t maxBytes) {
  OutputFiles files;
  ABSL_RETURN_IF_ERROR(
      addModel(files, std::move(model), initializers, path, maxBytes));
  return files.commit();
}
