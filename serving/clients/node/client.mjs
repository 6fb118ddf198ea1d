// Tokenizes and continues texts over gRPC, with no part of TensorFlow or tfexport.
//
// Usage: node client.mjs 127.0.0.1:8500 gpt2_base_en "Hello, my name is"
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const DEADLINE_MS = 120_000;
const VALUE_FIELDS = {
  DT_FLOAT: "float_val",
  DT_DOUBLE: "double_val",
  DT_INT32: "int_val",
  DT_STRING: "string_val",
  DT_INT64: "int64_val",
  DT_BOOL: "bool_val",
};

function connect(endpoint) {
  const file = fileURLToPath(new URL("prediction.proto", import.meta.url));
  const options = { keepCase: true, enums: String, longs: Number, defaults: true };
  const { serving } = grpc.loadPackageDefinition(protoLoader.loadSync(file, options)).tensorflow;
  // gRPC refuses replies over 4 MiB by default.
  const channel = { "grpc.max_receive_message_length": -1 };
  return new serving.PredictionService(endpoint, grpc.credentials.createInsecure(), channel);
}

// Returns an object for each text, with its row of every output. A padded row keeps its padding.
async function predict(client, model, signature, texts) {
  const text = {
    dtype: "DT_STRING",
    tensor_shape: { dim: [{ size: texts.length }] },
    string_val: texts.map((one) => Buffer.from(one)),
  };
  const request = { model_spec: { name: model, signature_name: signature }, inputs: { text } };
  const call = promisify(client.Predict).bind(client);
  const { outputs } = await call(request, { deadline: Date.now() + DEADLINE_MS });
  return texts.map((_, index) => {
    const entries = Object.entries(outputs).map(([name, tensor]) => [name, rowOf(tensor, index)]);
    const row = Object.fromEntries(entries);
    // A bad row does not fail the request, so always look at `error`.
    if (row.error) throw new Error(`Row ${index}: ${row.error}`);
    return row;
  });
}

// Returns one value from a tensor of the shape [rows], and a flat list from any other.
function rowOf(tensor, index) {
  const rowShape = tensor.tensor_shape.dim.slice(1);
  const width = rowShape.reduce((product, axis) => product * axis.size, 1);
  const values = tensor[VALUE_FIELDS[tensor.dtype]].slice(index * width, (index + 1) * width);
  const row = tensor.dtype === "DT_STRING" ? values.map(String) : values;
  return rowShape.length ? row : row[0];
}

const [endpoint, model, ...texts] = process.argv.slice(2);
if (!texts.length) {
  console.error("Usage: node client.mjs HOST:PORT MODEL TEXT...");
  process.exit(2);
}
const client = connect(endpoint);
try {
  const tokens = await predict(client, model, "tokenize", texts);
  const answers = await predict(client, model, "serving_default", texts);
  tokens.forEach(({ token_ids, length }, index) => {
    const { completion } = answers[index];
    console.log(JSON.stringify({ token_ids: token_ids.slice(0, length), completion }));
  });
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
