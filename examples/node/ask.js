// Asks a Chiasm gateway about a picture, and prints the answer as it streams.
const fs = require("node:fs");
const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

async function ask(address, picture, question) {
  if (!question) throw new Error("usage: node ask.js HOST:PORT PICTURE QUESTION");
  const includeDirs = [path.join(__dirname, "../../protos")];
  const protos = loader.loadSync("chiasm/v1/chat.proto", { includeDirs });
  const { ChatService } = grpc.loadPackageDefinition(protos).chiasm.v1;
  const client = new ChatService(address, grpc.credentials.createInsecure());

  const metadata = new grpc.Metadata();
  const key = process.env.CHIASM_API_KEY;
  if (key) metadata.set("authorization", `Bearer ${key}`);
  const content = [{ image: { data: fs.readFileSync(picture) } }, { text: question }];
  const request = { messages: [{ role: "user", content }], maxTokens: 64, temperature: 0 };
  // The deadline reaches the engine, which stops the work when it passes.
  for await (const response of client.Chat(request, metadata, { deadline: Date.now() + 300_000 })) {
    process.stdout.write(response.text ?? "");
  }
  console.log();
}

ask(...process.argv.slice(2)).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
