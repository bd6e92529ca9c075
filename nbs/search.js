// The site's search. Quarto's own looks for the query as one run of letters, so "unknown verdict" finds nothing and
// "NaN" finds "provenance". This one matches words in any order. It takes the place of Fuse, which Quarto calls.
(() => {
  const FILLERS = new Set("a an and are do for how i in is my of on or the to what with".split(" "));
  const stem = word => (word.length > 4 ? word.replace(/(ing|ed|es|e|s)$/, "") : word);
  const wordsOf = text => (text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? []).map(stem);

  // A whole word counts in full, and the start of one, as while it is being typed, for less.
  const hits = (words, wanted) =>
    words.reduce((sum, word) => sum + (word === wanted ? 1 : word.startsWith(wanted) ? 0.3 : 0), 0);

  function weight(entry, wanted) {
    const inText = hits(entry.text, wanted);
    const damped = inText / (inText + 0.5 + entry.text.length / 400); // a long section has every word once
    return 3 * Math.min(hits(entry.section, wanted), 1) + Math.min(hits(entry.title, wanted), 1) + 2 * damped;
  }

  function excerpt(text, wanted) {
    const at = Math.max(text.search(new RegExp(`\\b${wanted}`, "i")), 0);
    return text.slice(at < 60 ? 0 : text.lastIndexOf(" ", at - 40) + 1).split(/\s+/, 40).join(" ");
  }

  window.Fuse = class {
    entries = [];

    add(item) {
      this.entries.push({item, title: wordsOf(item.title), section: wordsOf(item.section), text: wordsOf(item.text)});
    }

    search(query, {limit}) {
      const typed = query.trim().split(/\s+/);
      const meant = typed.filter(word => !FILLERS.has(word.toLowerCase()));
      const wanted = wordsOf((meant.length ? meant : typed).join(" "));
      const weighed = this.entries.map(entry => ({item: entry.item, weights: wanted.map(word => weight(entry, word))}));
      const rarity = wanted.map((_, at) => Math.log(1 + weighed.length / weighed.filter(each => each.weights[at]).length));
      const found = weighed.filter(({weights}) => weights.length && weights.every(Boolean));
      for (const each of found) {
        each.score = each.weights.reduce((sum, part, at) => sum + part * rarity[at], 0);
        // A name's own reference comes first, and the inner pages after the whole manual.
        each.rank = each.item.section === query.trim() && !each.item.inner ? 0 : each.item.inner ? 2 : 1;
      }
      found.sort((first, second) => first.rank - second.rank || second.score - first.score);
      return found.slice(0, limit).map(({item}) => ({item: {...item, text: excerpt(item.text, wanted[0])}}));
    }
  };
})();
