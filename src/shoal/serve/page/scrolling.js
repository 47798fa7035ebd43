// Keeps the end of a growing transcript in view, until the reader scrolls up.

const NEAR_END_PX = 48;

/** Starts to follow `content` in `scroller`. Returns a function that goes back to the end, as `button` does. */
export function followEnd(scroller, content, button) {
  let isFollowing = true;
  let lastTop = 0;
  const distanceToEnd = () => scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;

  function settle() {
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
    button.hidden = distanceToEnd() < NEAR_END_PX;
  }

  function goToEnd() {
    isFollowing = true;
    settle();
  }

  scroller.addEventListener("scroll", () => {
    // The position also falls when the content shrinks, but then it stays at the end.
    if (scroller.scrollTop < lastTop && distanceToEnd() > 1) isFollowing = false;
    if (scroller.scrollTop > lastTop && distanceToEnd() < NEAR_END_PX) isFollowing = true;
    lastTop = scroller.scrollTop;
    button.hidden = isFollowing || distanceToEnd() < NEAR_END_PX;
  });
  // What the reader unfolds in a finished turn stays under the pointer.
  content.addEventListener("click", ({ target }) => {
    if (target.closest("[aria-busy=false] summary")) isFollowing = false;
  });
  const observer = new ResizeObserver(settle);
  observer.observe(content);
  observer.observe(scroller);
  button.onclick = goToEnd;
  return goToEnd;
}
