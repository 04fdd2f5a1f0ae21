description: The last word of a passage from a novel (Paperno et al., 2016), in OpenAI's version.
kind: last_word
folders: lambada
hub: [EleutherAI/lambada_openai, default]
files:
  test: lambada_test.jsonl
sizes: {test: 5153}
templates:
  harness: "{text|raw}"
