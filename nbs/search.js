// The site's search. Quarto's own looks for the query as one run of letters, so "unknown verdict" finds nothing and
// "NaN" finds "provenance". This one ranks sections by the words that they share with the query, and needs only one.
// It takes the place of Fuse, which Quarto calls.
(() => {
  const FILLERS = new Set(
    ("a an and are be can did do does for from get has have how i if in into is it me my of on or should that the " +
      "there this to use want was what when where which why will with you").split(" "),
  );
  // What readers call a thing, and what the pages call it.
  const SYNONYMS = [
    [/\b(exit|return) ?codes?\b/i, "exit status"],
    [/\b(quick ?start|get(ting)? started)\b/i, "tour"],
    [/\brelease notes\b/i, "changelog"],
  ];
  const split = text => text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
  const stem = word =>
    word
      .replace(/(?<=.{3}[iy])z/, "s") // "optimizer" finds "optimiser"
      .replace(/(?<=.{2})ies$/, "y")
      .replace(/(?<=.{2}[^su])s$/, "")
      .replace(/(?<=.{3})(ation|(at)?(ing|ed|e)|age)$/, "")
      .replace(/(?<=.{2})([^aeiou\d])\1$/, "$1");
  // Neighbours also count as one word. So "huggingface" finds "Hugging Face", and a phrase beats its scattered words.
  const pairsOf = words => words.slice(1).map((word, at) => stem(words[at] + word));

  function tally(text) {
    const words = split(text);
    const counts = new Map();
    for (const term of [...words.map(stem), ...pairsOf(words)]) counts.set(term, (counts.get(term) ?? 0) + 1);
    return {counts, words: [...new Set(words)], length: words.length};
  }

  // A whole word counts in full, and the start of one, as while it is being typed, for less.
  const hits = (field, {term, start}) =>
    field.counts.get(term) ?? (start && field.words.some(word => word.startsWith(start)) ? 0.3 : 0);

  function weight(entry, wanted) {
    const inText = hits(entry.text, wanted);
    const damped = inText / (inText + 0.5 + entry.text.length / 400); // a long section has every word once
    return 2 * Math.min(hits(entry.heading, wanted), 1) + Math.min(hits(entry.title, wanted), 1) + 2 * damped;
  }

  function excerpt(text, terms) {
    const words = text.split(/\s+/);
    const at = words.findIndex(word => split(word).some(part => terms.includes(stem(part))));
    return words.slice(at < 10 ? 0 : at - 6).slice(0, 40).join(" ");
  }

  // After a slow search, Quarto makes another index of just its results. A further word may need the rest.
  const entries = new Map();

  window.Fuse = class {
    add(item) {
      if (entries.has(item.href)) return;
      const heading = tally(item.section || `${item.subtitle} ${item.href.match(/(\w+)\.html/)[1]}`);
      entries.set(item.href, {item, heading, title: tally(item.title), text: tally(item.text)});
    }

    search(query, {limit}) {
      const typed = split(SYNONYMS.reduce((text, [theirs, ours]) => text.replace(theirs, ours), query));
      const meant = typed.every(word => FILLERS.has(word)) ? typed : typed.filter(word => !FILLERS.has(word));
      const words = meant.map(word => ({term: stem(word), start: word === typed.at(-1) && word}));
      const wanted = [...words, ...pairsOf(typed).map(term => ({term}))];
      const all = [...entries.values()].map(entry => ({...entry, weights: wanted.map(each => weight(entry, each))}));
      const rarity = wanted.map((_, at) => Math.log(1 + all.length / (1 + all.filter(each => each.weights[at]).length)));
      const found = all.filter(({weights}) => weights.slice(0, words.length).some(Boolean));
      for (const each of found) {
        const shared = each.weights.slice(0, words.length).filter(Boolean).length;
        const part = (weight, at) => weight * rarity[at] * (at < words.length ? 1 : 0.3);
        each.score = shared * each.weights.reduce((sum, weight, at) => sum + part(weight, at), 0);
        // A name's own reference comes first, and an inner page only where it fits far better than the manual.
        each.score *= each.item.inner ? 0.25 : each.item.section === query.trim() ? 100 : 1;
      }
      found.sort((first, second) => second.score - first.score);
      const terms = words.map(({term}) => term);
      return found.slice(0, limit).map(({item}) => ({item: {...item, text: excerpt(item.text, terms)}}));
    }
  };
})();
