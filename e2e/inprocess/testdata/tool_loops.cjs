// Runs a tool loop of Vercel's AI SDK against Baton, plain and streamed. Usage: tool_loops.cjs PROVIDER URL

const { createAnthropic } = require("@ai-sdk/anthropic");
const { createOpenAI } = require("@ai-sdk/openai");
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

async function main() {
  const [provider, url] = process.argv.slice(2);
  const create = { openai: createOpenAI, anthropic: createAnthropic }[provider];
  const request = {
    model: create({ baseURL: url + "/v1", apiKey: "made-up" })("tiny"),
    prompt: "What is the weather in Paris?",
    tools: { get_weather: tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `sunny in ${city}` }) },
    stopWhen: stepCountIs(3),
  };
  console.log("answer:", (await generateText(request)).text);
  console.log("answer:", await streamText(request).text);
}

main();
