description: Perplexity on Wikipedia articles (Merity et al., 2016), one document to each top-level heading.
kind: perplexity
folders: [wikitext2, wikitext-2-raw]
hub: [EleutherAI/wikitext_document_level, wikitext-2-raw-v1]
layout: wikitext
files:
  test: wiki.test.raw
sizes: {test: 62}
columns: {text: page}
templates:
  harness: "{text|detokenize}"
  raw: "{text|raw}"
