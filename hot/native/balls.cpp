// `hot/balls.py` by a breadth-first search from each node.
#include "common.h"

struct Graph {  // in CSR layout
    const Int *firsts, *targets, *edges;
    Int size;

    Int degree(Int node) const { return firsts[node + 1] - firsts[node]; }
};

namespace {

struct Step {
    Int before, slot, after;  // places in the ball, and the edge's place in `targets`
};

class Ball {
    const Graph graph;
    std::vector<int32_t> place;  // of each node of the graph, or -1

    void keep(Int count) {
        for (size_t m = count; m < nodes.size(); m++) place[nodes[m]] = -1;
        nodes.resize(count), distances.resize(count);
    }

    void add(Int node, Int distance) {
        place[node] = nodes.size();
        nodes.push_back(node), distances.push_back(distance);
    }

  public:
    std::vector<Int> nodes, distances;  // ascending by distance
    std::vector<Step> steps;            // ascending by `before`

    explicit Ball(Graph graph) : graph(graph), place(graph.size, -1) {}

    // Gives the radius.
    Int grow(Int centre, Int hops, Int max_paths) {
        keep(0), add(centre, 0);
        Int paths = graph.degree(centre), shell = 0;
        for (Int radius = 0; radius < hops; radius++) {
            const Int inner = nodes.size();
            for (; shell < inner && paths <= max_paths; shell++)
                for (Int e = graph.firsts[nodes[shell]]; e < graph.firsts[nodes[shell] + 1]; e++)
                    if (const Int node = graph.targets[e]; place[node] < 0)
                        add(node, radius + 1), paths += graph.degree(node);
            if (paths > max_paths) return keep(inner), radius;
        }
        return hops;
    }

    // Keeps the members whose own radius reaches the centre, and finds the steps between them.
    void settle(const Int* radii) {
        Int kept = 0;
        for (size_t m = 0; m < nodes.size(); m++) {
            const bool is_kept = distances[m] <= std::max<Int>(radii[nodes[m]], 1);
            place[nodes[m]] = is_kept ? kept : -1;
            if (is_kept) nodes[kept] = nodes[m], distances[kept++] = distances[m];
        }
        nodes.resize(kept), distances.resize(kept), steps.clear();
        for (Int m = 0; m < kept && radii[nodes[0]]; m++)
            for (Int e = graph.firsts[nodes[m]]; e < graph.firsts[nodes[m] + 1]; e++)
                if (const Int after = place[graph.targets[e]]; after >= 0)
                    steps.push_back({m, e, after});
    }

    Int count_within(Int hops) const {
        return std::upper_bound(distances.begin(), distances.end(), hops) - distances.begin();
    }
};

class Walks {
    typedef double Both __attribute__((vector_size(16)));  // a chance and a count
    std::vector<Both> now, next, leaving;
    std::vector<double> earlier, inner_degrees;
    std::vector<char> is_joined;
    std::vector<Int> corners;

  public:
    // Writes the first `near` members' chances, then their counts, to rows of `width`.
    void write(const Graph& graph, const Ball& ball, Int near, Int random_steps, Int counted_steps,
               float* out, Int width) {
        const Int size = ball.nodes.size();
        now.assign(size, Both{}), next.assign(size, Both{}), leaving.resize(size);
        earlier.assign(size, 0), inner_degrees.assign(size, 0);
        for (Int m = 0; m < size; m++)
            leaving[m] = Both{1.0 / std::max<Int>(graph.degree(ball.nodes[m]), 1), 1};
        for (const Step& step : ball.steps) inner_degrees[step.after]++;
        now[0] = Both{1, 1} * leaving[0];
        for (Int length = 1; length <= std::max(random_steps, counted_steps); length++) {
            for (const Step& step : ball.steps) next[step.after] += now[step.before];
            for (Int m = 0; m < size; m++) {
                const Both sum = next[m] - Both{0, earlier[m] * (inner_degrees[m] - (length > 2))};
                earlier[m] = now[m][1], now[m] = sum * leaving[m], next[m] = Both{};
                if (m >= near) continue;
                if (length <= random_steps) out[m * width + length - 1] = sum[0];
                if (1 < length && length <= counted_steps)
                    out[m * width + random_steps + length - 2] = sum[1];
            }
        }
    }

    // Writes the number of 4-cliques on the edge to each neighbour, to every `width`-th of `out`.
    void write_cliques(const Ball& ball, Int near, float* out, Int width) {
        const Int size = ball.count_within(1);
        is_joined.assign(size * size, 0);
        for (const Step& step : ball.steps)
            if (step.before < size && step.after < size) is_joined[step.before * size + step.after] = 1;
        for (Int m = 0; m < near; m++) {
            Int cliques = 0;
            corners.clear();
            for (Int one = 1; 0 < m && m < size && one < size; one++) {
                if (!is_joined[m * size + one]) continue;
                for (const Int other : corners) cliques += is_joined[one * size + other];
                corners.push_back(one);
            }
            out[m * width] = cliques;
        }
    }
};

}  // namespace

struct Search {
    Graph graph;
    Int *radii, *counts;
    Int hops, walk_hops, max_paths, random_steps, counted_steps;
    Int *members, *paths;  // [3, counts[0]] and [3, counts[1]]
    float* walks;          // [counts[0], random_steps + counted_steps]
};

extern "C" Status ball_radii(const Search* s) {
    if (!is_within(s->graph.targets, s->graph.firsts[s->graph.size], s->graph.size)) return BAD_INDEX;
    Ball ball(s->graph);
    for (Int node = 0; node < s->graph.size; node++)
        s->radii[node] = ball.grow(node, s->walk_hops, s->max_paths);
    return DONE;
}

// Without `members`, it only counts the members and the paths, so that they can be allocated.
extern "C" Status ball_members(const Search* arguments) {
    const Search s = *arguments;
    Ball ball(s.graph);
    Walks walks;
    const Int width = s.random_steps + s.counted_steps;
    Int member = 0, path = 0;
    for (Int node = 0; node < s.graph.size; node++) {
        ball.grow(node, std::min(s.radii[node], s.members ? s.walk_hops : s.hops), s.max_paths);
        ball.settle(s.radii);
        const Int near = ball.count_within(s.hops);
        for (const Step& step : ball.steps) {
            if (step.before >= near || step.after >= near) continue;
            if (s.members) {
                s.paths[path] = member + step.after;
                s.paths[s.counts[1] + path] = member + step.before;
                s.paths[2 * s.counts[1] + path] = s.graph.edges[step.slot];
            }
            path++;
        }
        if (s.members) {
            std::fill_n(s.members + member, near, node);
            std::copy_n(ball.nodes.begin(), near, s.members + s.counts[0] + member);
            std::copy_n(ball.distances.begin(), near, s.members + 2 * s.counts[0] + member);
            float* rows = s.walks + member * width;
            walks.write(s.graph, ball, near, s.random_steps, s.counted_steps, rows, width);
            walks.write_cliques(ball, near, rows + width - 1, width);
        }
        member += near;
    }
    s.counts[0] = member, s.counts[1] = path;
    return DONE;
}
